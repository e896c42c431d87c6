"""Named tasks (what --env takes), presets (what --preset takes), and their preprocessing."""
