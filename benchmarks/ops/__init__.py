"""Single ops beside their plain JAX forms and PyTorch, and the check of the GPU kernels."""
