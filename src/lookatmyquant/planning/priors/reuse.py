"""What a model has in common with its fine-tunes."""

import hashlib
import json
from itertools import zip_longest

from ...errors import InputError
from ..layout import Layout, fitting_types
from ..menus import is_program
from ..profile import Profile
from ..stored import VERSION


def shape_key(layout: Layout) -> str:
    """Of the architecture, the tensors' names and shapes in order, and this package's version."""
    shapes = [(tensor.name, tensor.shape) for tensor in layout.tensors]
    return hashlib.sha256(json.dumps([VERSION, layout.architecture, shapes]).encode()).hexdigest()[:16]


def check_serves(profile: Profile, layout: Layout, calibrated: bool) -> None:
    """Refuse a profile that cannot stand in for one of a model with this layout."""
    its, instead = f"The profile of {profile.model.name}", "Measure this model, or give --prior."
    if profile.layout.native != layout.native:
        menu, other = ("native", "gguf") if layout.native else ("gguf", "native")
        raise InputError(f"{its} is of the {other} menu, and this file needs one from `lamq measure --menu {menu}`.")
    if profile.rewrite:
        raise InputError(f"{its} is of a rewrite of that model. Measure it without --rewrite, or drop --profile.")
    if shape_key(profile.layout) != shape_key(layout):
        raise InputError(f"{its} is for other shapes: {_difference(profile.layout, layout)}. {instead}")
    for piece in layout.pieces:
        if piece.name not in profile.options:
            raise InputError(f"{its} did not measure {piece.name}. {instead}")
        measured = {option.program for option in profile.options[piece.name]}
        if program := next((k for k in fitting_types(piece) if is_program(k) and k not in measured), None):
            raise InputError(f"{its} did not measure {program}. Measure with that --program, or drop it.")
    if profile.caches and _caches(profile.layout) != _caches(layout):
        raise InputError(f"{its} is for another arrangement of attention heads or caches. {instead}")
    if calibrated and not profile.calibration:
        raise InputError(f"{its} was made with --calibration none. Give that here too, or give --prior instead.")
    if profile.calibration and layout.native and not calibrated:
        raise InputError(f"{its} ranks a table's rows by their use, which takes text. Drop --calibration none.")


def _caches(layout: Layout) -> list[tuple[str, int]]:
    return [(cache.name, cache.width) for cache in layout.caches]


def _difference(theirs: Layout, ours: Layout) -> str:
    def described(layout: Layout) -> list[str]:
        return [f"the architecture {layout.architecture}", *(f"{t.name} of {list(t.shape)}" for t in layout.tensors)]

    pairs = zip_longest(described(theirs), described(ours), fillvalue="no more tensors")
    return next(f"where it has {there}, this model has {here}" for there, here in pairs if there != here)
