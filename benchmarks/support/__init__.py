"""The harness, corpus readers and baselines that the benchmarks share."""
