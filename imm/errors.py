"""The error that bad input raises."""


class ImmError(ValueError):
    """Bad input. The message names the cause and is fit to show without a traceback."""
