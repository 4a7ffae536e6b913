"""The days and cost of a whole run: phases, failures, checkpoints and RL."""
