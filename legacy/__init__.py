"""What only the stored runs of earlier formats need."""
