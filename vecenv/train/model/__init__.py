"""The network: its description, its definition in torch, and the two forms that run it."""
