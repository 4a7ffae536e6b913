"""The commands. Each imports its study in its body, so that start-up stays quick."""
