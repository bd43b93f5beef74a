"""Beside the main read: the paper's longer ablations, and what is our own."""
