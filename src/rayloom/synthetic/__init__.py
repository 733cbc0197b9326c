"""Generated scenes with exact depth, for the demo and the tests."""
