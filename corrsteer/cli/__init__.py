"""The command line. Commands import their dependencies lazily, so that `--help` is fast."""

from corrsteer.utils.privacy import disable_telemetry

disable_telemetry()
