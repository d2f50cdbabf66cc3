"""The schema and loading of params.yaml."""
