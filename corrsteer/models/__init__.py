"""Identifies, loads and hooks into transformers models."""
