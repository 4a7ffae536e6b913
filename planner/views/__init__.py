"""How is it shown? Nothing here computes a figure."""
