"""The project's own benchmarks. Run `python -m benchmarks --help` in a clone."""
