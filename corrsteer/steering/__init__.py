"""Interventions on the residual stream, and how they are applied to a forward pass."""
