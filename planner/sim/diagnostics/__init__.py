"""What a result says beside its figures: warnings, keys without effect, and the error interval."""
