"""All that is known of Megatron, torchtitan and plain PyTorch: one folder for each."""
