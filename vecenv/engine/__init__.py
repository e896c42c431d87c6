"""The parent's side: from `make` to batches."""
