"""Which assumptions a step's time and cost, or a choice between two jobs, turn on."""
