"""Runs model work on Ray."""
