"""The machinery of the layout search: the space, optimistic bounds over it, and the choice of what to simulate."""
