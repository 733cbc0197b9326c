"""Images with cameras, read from the formats that other programs write."""
