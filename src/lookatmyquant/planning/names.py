"""Names that users type: any letter case is accepted, and a slip gets a suggestion."""

import difflib
from collections.abc import Collection

from ..errors import InputError


def nearest(text: str, names: Collection[str]) -> str:
    """A sentence that suggests the closest of `names`, with a space before it, or nothing."""
    close = difflib.get_close_matches(text[:200], names, n=1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""


def known_name(text: str, names: Collection[str], what: str) -> str:
    """`text` as one of the upper-case `names`. `what` is the kind of name, for the message."""
    name = text.strip().upper()
    if name not in names:
        raise InputError(f"{text!r} is not {what}.{nearest(name, names)} Choose from {', '.join(names)}.")
    return name
