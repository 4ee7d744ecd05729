"""The profiler, and hints for PyTorch's names."""
