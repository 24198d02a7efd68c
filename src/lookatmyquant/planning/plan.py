"""A type for every piece, and all else that building needs. Users may edit it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..effort import Effort
from ..errors import InputError
from .calibration import Calibration
from .layout import Layout, check_fits
from .memory.footprint import Footprint
from .memory.serving import Serving
from .menus import EXACT_CACHE, GGUF_MENU, NATIVE_MENU, is_program, known_type
from .names import known_name, nearest
from .profile import Profile
from .recipes.stock import known_recipe
from .rewrite import Rewrite
from .stored import Stored, load
from .targets import Target
from .values import Count, ModelId, Seed


class Plan(Stored):
    kind: Literal["plan"] = "plan"
    model: ModelId
    budget: str  # as a user would type it
    like: Annotated[str, AfterValidator(known_recipe)] | None
    max_kl: Annotated[float, Field(gt=0)] | None
    pins: tuple[str, ...]  # kept for planning again, if the built file misses max_kl
    max_bytes: Count | None  # the ceiling on the file
    bytes: Count  # this and predicted_kl describe the plan as it was made, before any edit
    predicted_kl: Annotated[float, Field(ge=0)] | None
    guessed: bool = False  # whether that comes from a prior or another model's profile
    target: Target | None = None
    price: Annotated[float, Field(ge=0)] | None = None  # on that target, in bits a token
    effort: Effort
    seed: Seed
    native: bool = False
    pieces: dict[str, str]  # name: type
    cache: dict[str, str] = Field(default_factory=dict)  # likewise; any that is not named has 16 bits
    flags: tuple[str, ...] = ()  # for llama.cpp, if the plan is for a machine
    memory: dict[str, Count] = Field(default_factory=dict)  # what it takes there, by place
    calibration: Calibration | None
    rewrite: Rewrite | None = None
    measured: str | None = None  # the rest of its profile, packed

    @model_validator(mode="after")
    def _max_kl_can_be_checked(self) -> Self:
        if self.max_kl is not None and self.calibration is None:
            raise ValueError("max_kl needs calibration")
        return self

    @property
    def programs(self) -> list[str]:
        """Users' own, among the pieces' types."""
        return list(dict.fromkeys(known_type(kind, "") for kind in self.pieces.values() if is_program(kind)))

    @property
    def context(self) -> int:
        """The tokens that each sequence's cache was priced at, or 0."""
        return Serving.of(self.flags).context if self.memory else self.target.context if self.target else 0

    def command(self, path: str, chats: bool) -> list[str]:
        """Runs the file that is built from it."""
        if self.native:
            return ["lamq", "chat", path] if chats else ["lamq", "generate", path, "--prompt", "Once"]
        if self.flags:
            return ["llama-server", "-m", path, *self.flags]
        return ["llama-cli", "-m", path] if chats else ["llama-completion", "-m", path, "-p", "Once"]

    def profile(self) -> Profile | None:
        """What it was planned from. A plan of format 1 does not say."""
        rest = {key: getattr(self, key) for key in ("model", "effort", "seed", "calibration", "rewrite")}
        return Profile.unpacked(self.measured, **rest) if self.measured else None

    def cache_for(self, layout: Layout) -> dict[str, str]:
        """The type of every cache of `layout`."""
        caches = {cache.name: cache for cache in layout.caches}
        listed = _by_name(self.cache, caches)
        if stray := next((name for name in listed if name not in caches), None):
            raise InputError(f"The plan lists {stray!r}, which is not a cache of this model. Remove that line.")
        types = {
            name: known_name(listed.get(name, EXACT_CACHE), cache.types(layout.native), f"a type for {name}")
            for name, cache in caches.items()
        }
        if not layout.native and len(set(types.values())) > 1:
            raise InputError("The plan's caches differ, and llama.cpp is fast with only one type. Give all the same.")
        return types

    def chosen_types(self, layout: Layout) -> dict[str, str]:
        """The type of every piece of `layout`, whether or not an edit has passed a ceiling."""
        pieces = {piece.name: piece for piece in layout.pieces}
        for name in (listed := _by_name(self.pieces, pieces)):
            if name not in pieces:
                raise InputError(
                    f"The plan lists {name!r}, which is not a piece of this model."
                    f"{nearest(name, pieces.keys() - listed.keys())} Correct or remove that line."
                )
        types = {}
        for name, piece in pieces.items():
            if name not in listed:
                raise InputError(f'The plan has no type for {name}. Add a line such as "{name}": "F16" under "pieces".')
            menu = NATIVE_MENU if layout.native else GGUF_MENU
            types[name] = known_type(listed[name], f"a type that {name} can take", menu)
            check_fits(piece, types[name])
        return types

    def types_for(self, layout: Layout) -> dict[str, str]:
        """The same, refusing a plan that cannot be built as it stands."""
        types = self.chosen_types(layout)
        if self.memory:
            self._check_memory(layout, types)
        size = layout.file_bytes(types)
        if self.max_bytes is not None and size > self.max_bytes:
            raise InputError(
                f"The plan's types make a file of {size:,} bytes, over its ceiling of {self.max_bytes:,}. "
                f'Choose smaller types, or set "max_bytes" in the plan to {size} or to null.'
            )
        return types

    def _check_memory(self, layout: Layout, types: Mapping[str, str]) -> None:
        """An edit may move bytes to the GPU, or into the cache, and leave the file no larger."""
        serving = Serving.of(self.flags)
        if set(self.cache_for(layout).values()) - {serving.cache}:
            raise InputError(f'The plan\'s "cache" is not the {serving.cache} of its "flags". Make them agree.')
        for place, size in Footprint(layout, serving.context, serving.slots).named(serving, types).items():
            if size > (planned := self.memory.get(place, 0)):
                raise InputError(
                    f"The plan now takes {size:,} bytes of {place} memory, over the {planned:,} that were planned. "
                    f'Undo the edit, plan again with --pin, or set "{place}" under "memory" in the plan to {size}.'
                )


def _by_name(types: Mapping[str, str], names: Collection[str]) -> dict[str, str]:
    """With each key in the letter case that `names` has it in."""
    spelled, found = {name.lower(): name for name in names}, {}
    for key, kind in types.items():
        if (name := key if key in names else spelled.get(key.strip().lower(), key)) in found:
            raise InputError(f"The plan lists {name!r} twice. Remove one line.")
        found[name] = kind
    return found


def load_plan(path: Path | str) -> Plan:
    return load(Plan, Path(path))
