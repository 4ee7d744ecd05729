"""Sparse gradients: rows by key, from a backward pass to the step that applies them."""
