"""What does one kernel or collective cost? Efficiency curves, and the fabric as a graph."""
