"""The network, from observations to actions and values."""
