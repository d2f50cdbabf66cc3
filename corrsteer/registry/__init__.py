"""The MLflow registry: runs, versions, aliases, promotion history and backups."""
