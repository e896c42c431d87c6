"""What a run measures: its counters, the episodes that have ended, and charts.

The logs that these are written to are in run/loggers.py.
"""
