"""One file for each way to represent a signal."""
