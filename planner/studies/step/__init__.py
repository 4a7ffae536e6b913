"""Further questions about one scenario: advice, the optimizer step, and where the ranks lie."""
