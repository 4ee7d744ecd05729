"""Rows by key: the cache, lookups and scans."""
