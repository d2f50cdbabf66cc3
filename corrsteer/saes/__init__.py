"""Sparse autoencoders: loading, training and reconstruction metrics."""
