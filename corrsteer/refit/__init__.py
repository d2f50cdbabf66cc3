"""The Prefect flow: stages, gate, promotion."""

from corrsteer.utils.privacy import disable_telemetry

# flows/deployments.py imports this package before Prefect, which reads its environment at import.
disable_telemetry()
