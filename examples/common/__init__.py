"""What the examples share: reading files, default data and command-line manners."""
