"""Imported before conftest.py, and so before any library that reads these variables."""

from corrsteer.utils.privacy import disable_telemetry

disable_telemetry()
