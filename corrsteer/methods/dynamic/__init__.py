"""Variant D: feature selection, the optimizer and the training loop."""
