"""Fast neural radiance fields."""
