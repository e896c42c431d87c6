"""Work that spans many runs: seeds, sweeps and comparisons. `train` is here, for its `seeds`."""
