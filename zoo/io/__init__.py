"""What a fit consists of, as one file and back."""
