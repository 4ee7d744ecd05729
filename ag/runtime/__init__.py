"""What runs: the tape, its plans, the executor, and the memory of Params."""
