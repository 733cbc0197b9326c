"""What leaves Rayloom for other programs: pictures, videos, meshes and points."""
