"""One training step, from a job to its `Result`. Start at `step.py`."""
