"""The operators, one file per family. Each has its checks, its kernels and its function side by side."""
