"""The files of a store: LMDB's environment, its locks and pages, and the system calls."""
