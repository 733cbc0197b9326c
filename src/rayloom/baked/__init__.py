"""Scenes that need no large network, and baking any field into them."""
