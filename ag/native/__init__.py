"""The machine: the JIT layer and its cache, intrinsics, locks and signals. It knows no graph."""
