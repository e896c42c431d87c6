"""What surrounds the training loop: its folder, logs, display and signals."""
