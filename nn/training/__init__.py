"""What `nn.Trainer` is made of."""
