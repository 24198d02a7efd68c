"""Types that the user chooses for some pieces, leaving the rest to the solver."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..errors import InputError
from .layout import Layout, Tensor, check_fits
from .menus import known_type
from .names import nearest

MAX_GLOB_LENGTH = 1000


class Pin(NamedTuple):
    glob: str
    type: str

    def __str__(self) -> str:
        return f"{self.glob}={self.type}"


def parse_pins(pins: Iterable[str] | Mapping[str, str]) -> tuple[Pin, ...]:
    """From GLOB=TYPE texts, or a mapping of globs to types."""
    if isinstance(pins, Mapping):
        pins = [f"{glob}={type_name}" for glob, type_name in pins.items()]
    return tuple(map(_parse_pin, [pins] if isinstance(pins, str) else pins))


def _parse_pin(text: str) -> Pin:
    glob, _, type_name = text.partition("=")
    if not glob.strip() or not type_name.strip():
        raise InputError(f"The pin {text!r} is not GLOB=TYPE. Write it like 'blk.*.attn_v=Q8_0'.")
    if len(glob) > MAX_GLOB_LENGTH:
        raise InputError(f"A pin's pattern is over the limit of {MAX_GLOB_LENGTH} characters. Split it into several.")
    return Pin(glob.strip(), known_type(type_name, "a type that a pin can take"))


def pinned_types(layout: Layout, pins: Iterable[Pin]) -> dict[str, str]:
    """The type of each pinned piece, by name. Where pins overlap, the later one wins."""
    known = _names(layout)
    matches = [(pin, _matching_pieces(layout, known, pin)) for pin in pins]
    types = {piece.name: pin.type for pin, pieces in matches for piece in pieces}
    for pin, pieces in matches:
        held = [piece for piece in pieces if types[piece.name] == pin.type]
        if not held:
            raise InputError(f"The pin {str(pin)!r} has no effect, because later pins override it. Put it after them.")
        for piece in held:
            check_fits(piece, pin.type)
    return types


def _names(layout: Layout) -> dict[str, list[str]]:
    """All that each tensor answers to."""
    aliases: dict[str, list[str]] = {}
    for tensor in layout.stock.tensors if layout.native and layout.original else ():
        aliases.setdefault(next(iter(tensor.sources), ""), []).append(tensor.name)

    def forms(tensor: Tensor) -> list[str]:
        names = tensor.name, *tensor.sources, *(name for source in tensor.sources for name in aliases.get(source, ()))
        return [form for name in names for form in (name, name.removesuffix(".weight"))]

    return {tensor.name: forms(tensor) for tensor in layout.tensors}


def _matching_pieces(layout: Layout, known: dict[str, list[str]], pin: Pin) -> list[Tensor]:
    glob = pin.glob.lower()
    matched = [t for t in layout.tensors if any(fnmatchcase(name.lower(), glob) for name in known[t.name])]
    if not matched:
        names = [name for piece in layout.pieces for name in known[piece.name]]
        inside = any(fnmatchcase(name.lower(), f"*{glob}*") for name in names)
        hint = f" Did you mean *{pin.glob}*?" if inside else nearest(pin.glob, names)
        raise InputError(
            f"The pin {str(pin)!r} matches no tensor.{hint} "
            "A pattern must match a whole GGUF or transformers name, such as 'blk.*.attn_v' or '*.v_proj'."
        )
    pieces = [tensor for tensor in matched if tensor.fixed is None]
    if not pieces:
        raise InputError(
            f"The pin {str(pin)!r} matches only tensors whose type is fixed, such as {matched[0].name} "
            f"({matched[0].fixed}). Remove it, or name a weight matrix."
        )
    return pieces
