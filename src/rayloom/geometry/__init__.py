"""Cameras, rays and spaces."""
