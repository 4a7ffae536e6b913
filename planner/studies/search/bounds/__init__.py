"""Lower bounds on a layout's step time and memory, from the simulator's own op costs."""
