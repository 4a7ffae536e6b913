"""Scoring the planner against measurements, and fitting its constants to them."""
