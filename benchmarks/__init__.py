"""Benchmarks. They report measurements, and have no pass or fail thresholds."""
