"""Figures that measure a model's answers."""
