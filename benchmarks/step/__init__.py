"""The training step of the experiment's recipes. A turn is one shuffled epoch on random data."""
