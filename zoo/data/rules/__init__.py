"""What holds in every row of a table: finding it, and keeping it in generated rows."""
