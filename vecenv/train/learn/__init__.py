"""Improving the network from stored steps, with PPO."""
