"""What happens when? A small SimPy engine, and the programs that it runs."""
