"""The recipe `sprint` beside the fastest public PyTorch recipe that we found."""
