"""Matrix products, sums and vector maths, for the kernels of operators."""
