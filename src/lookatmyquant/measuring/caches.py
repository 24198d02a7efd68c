"""The damage of each type for a layer's keys and values."""

from collections.abc import Mapping, Sequence

from ..codes.cache import rounded
from ..planning.caches import Cache
from .backward import Seen
from .trials import Damages


def cache_damages(caches: Sequence[Cache], native: bool, shape: Sequence[int], seen: Mapping[str, Seen]) -> Damages:
    """One batch's share, where all the held-out windows have this `shape`.

    A vector is rotated before it is rounded, so its error is as likely in any direction. Errors at two positions can
    still be alike, and then add up: in the first layer, a token has the same values wherever it is.
    The gradient includes that of any layers that share the cache.
    """
    damages = {}
    for cache in caches:
        x, gradient = (
            part.float().view(-1, shape[1], cache.width)
            for part in (seen[cache.name].inputs, seen[cache.name].gradient)
        )
        effects = ((kind, gradient.mT @ (rounded(x, kind) - x)) for kind in cache.types(native))
        count = 2 * cache.width * shape[0] * shape[1]
        damages[cache.name] = {kind: effect.square().sum().item() / count for kind, effect in effects}
    return damages
