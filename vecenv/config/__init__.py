"""A run's settings, presets, and the engine that they describe. None of it imports torch."""
