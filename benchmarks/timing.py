"""The names that layer.py imports."""

from expertway.benchmark.timing import SAMPLES, median_of_slowest, sample_us

__all__ = ["SAMPLES", "median_of_slowest", "sample_us"]
