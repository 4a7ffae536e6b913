"""The whole decision between candidates: training, RL and serving, and what the choice turns on."""
