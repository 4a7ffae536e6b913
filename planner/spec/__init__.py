"""What did the user say? Frozen models of a scenario, and the loading of every file."""
