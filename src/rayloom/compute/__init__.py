"""The only code that knows a device: kernels, the fused MLP and recorded graphs."""
