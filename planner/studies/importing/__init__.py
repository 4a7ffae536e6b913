"""From a real run's launch files and logs to a scenario and what was measured. Start at `import_run.py`."""
