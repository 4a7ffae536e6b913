"""torchtitan: its limits, and its launch script."""
