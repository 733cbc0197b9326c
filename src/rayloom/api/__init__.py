"""The public functions. Each command is a thin call of one of them."""

from rayloom.collector import without_collection

with without_collection():
    import torch  # noqa: F401
