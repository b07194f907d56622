"""The objective, the members and the one training loop."""
