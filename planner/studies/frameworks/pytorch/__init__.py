"""Plain PyTorch with FSDP2: its limits, and its launch script."""
