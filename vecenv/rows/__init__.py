"""What a row is, and where it lives."""
