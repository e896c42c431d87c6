"""Demonstrations as Minari datasets: recording an agent's, and reading any for cloning."""
