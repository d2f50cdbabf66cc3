"""Fitting methods, and the selection of one candidate on validation."""
