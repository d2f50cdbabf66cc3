"""Runs the gate on registered versions, and promotes or rolls back the champion."""
