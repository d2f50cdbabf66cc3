"""Creates a project, and previews its data."""
