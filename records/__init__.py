"""The bookkeeping of a run, which is the same for any model. metrics.py is the way in."""
