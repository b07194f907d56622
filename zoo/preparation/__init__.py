"""The user's data as a recipe's training rows: a likelihood for each column, and a `Batch`."""
