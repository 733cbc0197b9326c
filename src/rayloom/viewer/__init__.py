"""The live viewer: frames are rendered here, and viser shows them in a browser."""
