"""The damage of each type for a layer's keys and values."""

from collections.abc import Mapping, Sequence

from ..codes.cache import rounded
from ..model.products import squared_norms
from ..planning.caches import Cache
from .backward import Seen
from .trials import Damages


def cache_damages(caches: Sequence[Cache], native: bool, shape: Sequence[int], seen: Mapping[str, Seen]) -> Damages:
    """One batch's share, where all the held-out windows have this `shape`.

    A vector is rotated before it is rounded, so its error is as likely in any direction, and only the sizes matter.
    The gradient includes that of any layers that share the cache.
    """
    damages = {}
    for cache in caches:
        x, gradient = (
            part.view(-1, shape[1], cache.width) for part in (seen[cache.name].inputs, seen[cache.name].gradient)
        )
        weights = squared_norms(gradient, -1) / (2 * cache.width * shape[0] * shape[1])
        errors = {kind: squared_norms(rounded(x.float(), kind) - x, -1) for kind in cache.types(native)}
        damages[cache.name] = {kind: (weights * error).sum().item() for kind, error in errors.items()}
    return damages
