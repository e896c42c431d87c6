"""The built-in network on a CPU, in C. It computes what model/ and ppo.py define."""
