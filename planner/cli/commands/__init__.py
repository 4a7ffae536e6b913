"""The commands. A command's docstring is its `--help` text. It imports its study and views in its body."""
