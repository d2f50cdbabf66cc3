"""Runs interventions on labelled examples, and compares them with the unsteered model."""
