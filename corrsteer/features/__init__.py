"""Statistics of SAE features, and feature selection from those statistics."""
