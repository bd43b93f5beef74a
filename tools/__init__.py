"""What stands above the scripts: reports, checks, the benchmark and the Python interface."""
