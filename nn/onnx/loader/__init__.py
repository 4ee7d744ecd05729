"""From a file to a module: `support` checks it, `graph` lists its steps, `patterns` and `weights` rewrite them."""
