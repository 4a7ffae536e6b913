"""The best layout, and the fewest GPUs."""
