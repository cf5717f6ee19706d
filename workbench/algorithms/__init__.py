"""One file for each compression method."""
