"""Work that spans many runs: sweeps and comparisons."""
