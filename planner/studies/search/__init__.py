"""The best layout, and the fewest GPUs.

`space` lists the legal layouts, `screen` gives each a lower bound from `bounds`, and `branch_and_bound` simulates
those that might win, in the order that `surrogate` suggests. `search` and `size` are the two entry points.
"""
