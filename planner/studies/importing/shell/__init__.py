"""Reading a bash script without running it. Start at `script.py`."""
