"""Cropping, moving, copying and composing scenes."""
