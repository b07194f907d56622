"""The objective, the compiled step and the training loop. Knows no particular model."""
