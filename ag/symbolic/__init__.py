"""Sizes that stand for any value, so that one recording of a function serves many shapes. It knows no graph."""
