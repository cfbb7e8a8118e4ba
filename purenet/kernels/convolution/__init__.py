"""Convolution, its transpose, and its fusion with bias, ReLU and max pooling."""
