"""What a fit answers, in the user's units, and how it is saved."""
