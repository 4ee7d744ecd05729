"""From a function to a file: `exporting` traces it, `translation` applies the `rules`, and `writing` saves it."""
