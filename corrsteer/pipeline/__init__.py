"""Runs the DVC stages, and locates a build's files."""
