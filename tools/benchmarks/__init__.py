"""The parts of tools/bench.py. Each measures both sides of its ratios in one run."""
