"""Benchmarks of accuracy, calibration and speed. Run one with ``python -m benchmarks.NAME --help``."""
