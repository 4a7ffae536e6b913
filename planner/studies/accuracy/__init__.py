"""Measurements in; errors and fitted constants out."""
