"""Rows that are looked up by key: the one path that in-memory and stored embeddings share."""
