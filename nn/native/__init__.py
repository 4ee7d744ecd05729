"""Everything in `nn` that handles a raw address."""
