"""Timings, run as `python -m benchmarks.<name>` from the checkout. docs/performance.md has the results."""
