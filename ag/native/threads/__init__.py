"""What threads share: locks, critical sections, signals, and the pool that runs parts of large loops."""
