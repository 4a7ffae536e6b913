"""Megatron-LM, ms-swift and Megatron-DeepSpeed: their flags and their logs."""
