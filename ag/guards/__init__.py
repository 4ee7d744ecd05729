"""Finds out which Python values a recorded function reads, and checks before each replay that they are unchanged."""
