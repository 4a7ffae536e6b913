"""Streams, shared links and memory on SimPy. This package imports nothing else of the planner."""
