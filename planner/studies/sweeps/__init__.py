"""Many scenarios at once: sweeps and comparisons."""
