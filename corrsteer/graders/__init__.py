"""Graders: each class scores replies, and declares how tasks that use it are read."""
