"""How a file's tensors map back to the model's, kept in its metadata so that it can be scored without its base."""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from ...errors import InputError
from ...model.source import Source
from ..slot import Change, Slot
from ..split import Gguf

KEY = "lookatmyquant.mapping"  # zlib-compressed JSON, as an array of bytes
FORMAT = 1
MAX_BYTES = 2**26


def pack_mapping(source: Source, slots: Sequence[Slot], checksums: dict[str, int]) -> bytes:
    orders: dict[tuple[int, ...], int] = {}  # each is kept once, as its steps, which repeat from head to head

    def number(order: np.ndarray | None) -> int | None:
        return None if order is None else orders.setdefault(tuple(np.diff(order, prepend=0).tolist()), len(orders))

    records = [
        [
            *(s.name, s.sources, s.shape, s.transposed, number(s.rows), number(s.columns)),
            *(s.change and astuple(s.change), s.seen_as, s.turned, s.padding),
        ]
        for s in slots
    ]
    fields = {"format": FORMAT, "model": _outline(source), "slots": records, "orders": [*orders], "copied": checksums}
    return zlib.compress(json.dumps(fields, separators=(",", ":")).encode(), 9)


def unpack_mapping(file: Gguf, source: Source) -> tuple[list[Slot], dict[str, int]]:
    """The slots, and the checksums of those that are copied from the base."""
    try:
        unzip = zlib.decompressobj()
        fields = json.loads(unzip.decompress(np.asarray(file.metadata[KEY]).tobytes(), MAX_BYTES))
        if not unzip.eof or fields["format"] != FORMAT:
            raise ValueError
        orders = dict(enumerate(map(np.cumsum, fields["orders"])))
        slots = [
            Slot(
                *(name, tuple(sources), tuple(shape), transposed, orders.get(rows), orders.get(columns)),
                change=change and Change(*change),
                seen_as=seen_as and tuple(seen_as),
                turned=turned,
                padding=padding,
            )
            for name, sources, shape, transposed, rows, columns, change, seen_as, turned, padding in fields["slots"]
        ]
        model, checksums = fields["model"], dict(fields["copied"])
    except (zlib.error, ValueError, TypeError, KeyError, RecursionError):
        raise InputError(
            f"The {KEY} in {file.path} is damaged or from a newer version. Give the file's base with --base."
        ) from None
    if model != _outline(source):
        raise InputError(
            f"{file.path} is not a file of {source.name}: it was written for other parameters or another vocabulary. "
            "Name the model that it was made from, or give its base with --base."
        )
    return slots, checksums


def _outline(source: Source) -> str:
    outline = sorted(source.shapes.items()), sorted(source.tokenizer.get_vocab().items())
    return hashlib.sha256(json.dumps(outline).encode()).hexdigest()[:16]
