"""One module for each dataset. The scripts reach them through data.py."""
