"""Reads a task's data into examples, groups and splits."""
