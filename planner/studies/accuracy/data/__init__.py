"""Readers of measured runs, microbenchmarks and logs."""
