"""A run's settings, and the engine that they describe. None of it imports torch."""
