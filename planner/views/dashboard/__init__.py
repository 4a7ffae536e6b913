"""The live page. Its whole state is its address, and nothing that a browser sends is taken as a path."""
