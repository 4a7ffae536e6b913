"""One screen for each command."""
