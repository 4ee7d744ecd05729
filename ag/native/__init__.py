"""The machine: memory, the compiler of kernels (`jit`), and threads. It knows no graph."""
