"""Explicit vectors."""
