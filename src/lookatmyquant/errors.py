"""The one error that users are meant to see."""


class InputError(ValueError):
    """Bad input. The message names the cause and the way out; the command exits with status 2."""
