"""Files, hashes, tables, console output and process settings."""
