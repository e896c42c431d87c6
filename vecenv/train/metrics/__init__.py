"""What a run measures: its counters, the episodes that have ended, and charts of them."""
