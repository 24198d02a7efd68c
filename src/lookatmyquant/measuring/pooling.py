"""Less noise in the damages of native codes.

After a rotation, every code's error is white noise of a known size, so each trial of a piece measures the same
sensitivity. Where a few tokens carry the damage, one trial alone can be out by a factor of two.
"""

from collections.abc import Mapping
from statistics import fmean

from ..planning.menus import NATIVE_CODES

# On unit Gaussians, by bits from 1 up.
_TRELLIS = 0.276, 0.0703, 0.0179, 0.00458, 0.00117, 0.000307
_LLOYD_MAX = 0.363, 0.1175, 0.03455, 0.0095, 0.0025, 0.000644, 0.000163, 0.0000412
SQUARED_ERRORS = {kind: (_TRELLIS if "TR" in kind else _LLOYD_MAX)[bits - 1] for kind, bits in NATIVE_CODES.items()}
TRUSTED = range(3, 7)  # with fewer bits, feedback overloads a code; with more, its rare large errors show


def pooled(damages: Mapping[str, float]) -> dict[str, float]:
    """One piece's, by type. Other types than the native codes stay as they are."""
    found = [(NATIVE_CODES[kind], damages[kind] / SQUARED_ERRORS[kind]) for kind in damages if kind in NATIVE_CODES]

    def sensitivity(bits: int) -> float:
        usual = fmean([ratio for width, ratio in found if width in TRUSTED] or [0])
        return usual if bits in TRUSTED else max(usual, fmean(ratio for width, ratio in found if width == bits))

    return {k: sensitivity(NATIVE_CODES[k]) * SQUARED_ERRORS[k] if k in NATIVE_CODES else d for k, d in damages.items()}
