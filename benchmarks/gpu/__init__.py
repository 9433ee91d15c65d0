"""The checks and measurements for a GPU machine with no network: `python3 -m benchmarks.gpu`."""
