"""The one error that users are meant to see."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class InputError(ValueError):
    """Bad input. The message names the cause and the way out; the command exits with status 2."""


class SetbackError(InputError):
    """The machine is at fault, not the work so far, which is kept."""


class SmallGpuError(InputError):
    """Raised before any work, so the CPU can take over."""


@contextmanager
def explained() -> Iterator[None]:
    """Around every verb, for what fails in libraries too: they write temporary files and compiled kernels."""
    try:
        yield
    except BrokenPipeError:  # from a caller's own stream
        raise
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise SetbackError(
            f"Cannot carry on: {reason}. Check that the output, the cache (LAMQ_CACHE) and the temporary folder "
            "(TMPDIR) can be written and have room, then run the same command again."
        ) from error
