"""Errors that are somebody's mistake rather than a bug. Each message is one line, fit to show to that person."""


class EvenstepError(Exception):
    """Base of the errors that commands print without a traceback."""


class CheckpointError(EvenstepError):
    """The checkpoint is missing, damaged or of no known family."""


class NotAllowed(EvenstepError):
    """A remote caller's checkpoint leads where it may not. No reader passes over this, as some do a damaged file."""


class SettingsError(EvenstepError):
    """A start-up setting cannot be honoured."""


class InvalidInput(EvenstepError):
    """A request that cannot be answered as it stands. `field` is an OpenPI key, such as `observation/image`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class NonFiniteOutput(EvenstepError):
    """The model produced NaN or infinity, which must never reach a robot."""
