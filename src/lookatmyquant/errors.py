"""The one error that users are meant to see."""


class InputError(ValueError):
    """Bad input. The message names the cause and the way out; the command exits with status 2."""


class SetbackError(InputError):
    """The machine is at fault, not the work so far, which is kept."""


class SmallGpuError(InputError):
    """Raised before any work, so the CPU can take over."""
