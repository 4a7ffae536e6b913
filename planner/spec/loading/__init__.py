"""From files, shipped names and overrides to a `Scenario`. Start at `scenario.py`."""
