"""What the scripts stand on: files, flags, a run's folder. It knows nothing of the method."""
