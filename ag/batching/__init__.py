"""Runs like operators of a lazy graph as one: which go together, and how they are stacked."""
