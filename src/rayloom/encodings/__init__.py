"""Maps from positions and directions to features."""
