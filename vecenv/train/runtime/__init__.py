"""What torch and the machine need: devices, transfers, threads, seeds and the memory check."""
