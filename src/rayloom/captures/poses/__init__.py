"""Recovering the cameras of photographs or of a video, with COLMAP."""
