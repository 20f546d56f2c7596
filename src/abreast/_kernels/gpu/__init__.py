"""Triton kernels. Import them only when they are tried: Triton is slow to load, and may be absent."""
