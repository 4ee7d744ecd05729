"""Params, modules, and the walk from a module to its Params."""
