"""Small helpers that several studies use."""
