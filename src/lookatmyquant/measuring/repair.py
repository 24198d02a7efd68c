"""How much of a code's damage building takes back, by the cross term and by tuning."""

from ..codes.rescaling import SCALE_WORDS
from ..effort import Settings
from ..planning.menus import NATIVE_CODES, bits_of

UNREPAIRED = 0.9  # the share of a layer matrix's damage that is left once later matrices have been refitted


def error_at(bits: float) -> float:
    """Roughly how far values of this many bits are from the weights, over their size."""
    return 2 * 2**-bits


def is_tunable(kind: str) -> bool:
    return kind in SCALE_WORDS or kind in NATIVE_CODES


def relative_error(kind: str) -> float:
    return error_at(bits_of(kind))


def unrepaired(kind: str, repair: float) -> float:
    """The share of a type's damage that is left once its scales are tuned. See `Settings.repair`."""
    return 1 - repair * relative_error(kind) if is_tunable(kind) else 1


def left_by_repair(program: str, settings: Settings) -> float:
    """The share of a layer matrix's own damage that the cross term and tuning leave."""
    return UNREPAIRED * unrepaired(program, settings.repair)
