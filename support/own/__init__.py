"""A user's own images: tables, classes, splits and what is held out. Only a path loads this."""
