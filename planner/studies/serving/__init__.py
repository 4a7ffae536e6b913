"""A serving deployment's speed and cost."""
