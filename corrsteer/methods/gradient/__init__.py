"""The training data and batches of D and T, and T's objective and feature search."""
