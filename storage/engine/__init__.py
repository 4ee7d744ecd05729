"""An open store: its tables, records, commits and maintenance."""
