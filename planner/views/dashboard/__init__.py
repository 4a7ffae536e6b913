"""The dashboard. Its whole state is in the page's address, and nothing that a browser sends is read as a file path."""
