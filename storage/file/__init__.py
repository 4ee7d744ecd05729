"""The files of a store: the data file and its pages, the writer's environment, locks and pins, and the system calls."""
