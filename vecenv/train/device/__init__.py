"""Training on a GPU: the choice of one, and the recurrent state and storage that stay on it."""
