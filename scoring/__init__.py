"""How images are judged. metrics.py is the way in."""
