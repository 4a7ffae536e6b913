"""The RL loop: episodes, and the split of GPUs between the trainer and the rollouts."""
