"""What should I do? Questions that take many simulations: fitting, calibration and validation."""
