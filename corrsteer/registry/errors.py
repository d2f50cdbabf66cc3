"""Errors for registry states that the user has to resolve."""

from corrsteer.errors import InputError

RESTORE_ADVICE = "restore a backup with `corrsteer restore FILE`"


class RegistryUnavailableError(InputError):
    """The registry is missing or corrupt, or is not the one that the project uses."""


class MissingArtifactError(InputError):
    """A run was purged, or one of its files is missing or corrupt."""
