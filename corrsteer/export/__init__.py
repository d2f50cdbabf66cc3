"""Exports packs to other runtimes, after evaluating them as those runtimes apply them."""
