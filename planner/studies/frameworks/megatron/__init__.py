"""Megatron-LM: its limits, and its launch script."""
