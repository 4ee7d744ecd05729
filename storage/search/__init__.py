"""Exact search: one pass over a table where it lies, which keeps the best rows so far for each query."""
