"""Backends: who runs the workers, and where."""
