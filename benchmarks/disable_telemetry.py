"""Import this first: the libraries read their telemetry variables at import."""

from corrsteer.utils.privacy import disable_telemetry

disable_telemetry()
