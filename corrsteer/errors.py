"""Errors with a message for the user: the parameter, its value, the cause and the next step."""


class CorrSteerError(Exception):
    """The base class of CorrSteer's errors. A command that raises it exits with status 3."""

    exit_status = 3


class InputError(CorrSteerError):
    """An argument, setting or input file is invalid. The command exits with status 2."""

    exit_status = 2


class TransientError(CorrSteerError):
    """A failure that a retry may resolve, such as an unreachable server."""


class ModelNotFoundError(InputError):
    """The model's Hub commit or local directory no longer exists, so a retry cannot load it."""
