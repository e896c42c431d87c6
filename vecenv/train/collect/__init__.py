"""Acting in the envs, and storing the steps to learn from."""
