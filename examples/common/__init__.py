"""What the examples share: reading files, text features, default data and command-line manners."""
