"""Figures and names as pages, cards and the terminal write them."""

import numpy as np

NOTHING = 1e-12  # damage below this is the rounding of a float type


def unit(size: float) -> tuple[int, str]:
    """The one that suits so many bytes."""
    units = (10**10, 10**9, "GB"), (10**6, 10**6, "MB"), (10**3, 10**3, "KB")
    return next(((scale, name) for least, scale, name in units if abs(size) >= least), (1, "bytes"))


def in_bytes(size: float, sign: str = "", beside: float = 0) -> str:
    """In the unit of a larger size that it stands `beside`, if it would show in that."""
    scale, name = unit(beside if 20 * abs(size) >= unit(beside)[0] > 1 else size)
    return f"{size / scale:{sign if size else ''},.{int(scale > 1)}f} {name}".replace("-", "−")


def rounded(value: float, figures: int = 3, sign: str = "") -> str:
    if abs(value) < NOTHING:
        return "0"
    if not 1e-6 <= abs(value) < 1e6:
        return f"{value:{sign}.{figures - 1}e}".replace("-", "−")
    return np.format_float_positional(value, figures, fractional=False, trim="-", sign=bool(sign)).replace("-", "−")


def against(ours: float, theirs: float, less: str, more: str) -> str:
    """Such as "12% lower"."""
    ours, theirs = max(ours, NOTHING), max(theirs, NOTHING)
    if abs(change := ours / theirs - 1) < 0.005:
        return "about the same"
    if change < -0.995:
        return f"over 99% {less}"
    if change > 99:
        return f"over 100 times {more}"
    return f"{ours / theirs:.1f} times {more}" if change > 1 else f"{abs(change):.0%} {more if change > 0 else less}"


def one_line(text: str) -> str:
    """With control characters, line ends among them, spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
