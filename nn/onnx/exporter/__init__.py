"""From a function to a file: `exporting` traces it, `assembly` has the `rules` applied, and `writing` saves it."""
