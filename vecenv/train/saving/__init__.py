"""What a run keeps on disk: its folder, its checkpoints and its history."""
