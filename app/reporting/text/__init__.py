"""One text formatter for each family of results."""
