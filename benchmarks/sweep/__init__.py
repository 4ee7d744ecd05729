"""Times every operator, layer, loss and rule against eager PyTorch."""
