"""The best layout, and the fewest GPUs. `search` and `size` are the two entry points.

`space` says which layouts are legal. `tree` splits them into ever narrower nodes, each with lower bounds from `bounds`.
`branch_and_bound` takes the most promising node of the `frontier` in turn, starting from the layouts of `seeds`.
"""
