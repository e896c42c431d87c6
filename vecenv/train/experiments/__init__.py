"""`train`, and work that spans many runs: seeds, sweeps and comparisons.

- train.py: `train` itself. It is here because it can start a run for each of several seeds.
- seeds.py: those runs.
- sweep.py: a search for hyperparameters. study.py stores its trials.
- jobs.py: the processes in which seeds and trials run side by side.
- comparison.py: compares runs, with curves.py, conditions.py, grouping.py, labels.py and
  statistics.py.
- outputs.py: writes a comparison, with tables.py and figure.py.
"""
