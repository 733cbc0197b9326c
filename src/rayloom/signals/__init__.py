"""The same encodings, fitted to images, distance fields and volumes."""
