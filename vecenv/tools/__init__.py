"""Tools that tune or check an env on a running engine."""
