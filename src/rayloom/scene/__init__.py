"""What a scene is, how it is scored, and how it is stored."""
