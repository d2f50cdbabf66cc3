"""Presents a pack: text tables, the model card and the HTML report."""
