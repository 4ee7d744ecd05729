"""Everything in `ag` that compiles code or handles a raw address."""
