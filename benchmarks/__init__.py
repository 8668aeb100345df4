"""Each stage beside its best peer: `python -m benchmarks`."""
