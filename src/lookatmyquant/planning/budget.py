"""What a user asks for: a ceiling on the file, its price, its time, its KL or its memory."""

import math
import os
import re
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from fractions import Fraction
from typing import Any, Self, TypedDict

from ..errors import InputError
from .layout import Layout
from .memory.hardware import MARGIN, MAX_GPUS, Hardware, this_machine
from .memory.serving import MAX_SLOTS
from .recipes.stock import known_recipe, stock_bytes
from .recipes.tiers import known_tier, tier_bytes
from .targets import DISK, MAX_CONTEXT, Target, read_target

MAX_SIZE = 10**14
MAX_BPW = 64
_SMALLEST_BARE_SIZE = 10_000  # below this, a number with no unit was surely not meant as bytes

_FLAGS = "--size", "--bpw", "--like", "--max-kl", "--tier", "--as-fast-as", "--vram", "--ram", "--fit"
_SIZE = re.compile(r"([0-9.,]{1,30})\s*([A-Za-z]{0,5})")
_UNITS = {
    **dict.fromkeys(["", "b", "byte", "bytes"], 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


class BudgetOptions(TypedDict, total=False):
    """The keywords of `Budget.parse`, which the verbs pass on."""

    size: str | int | None
    bpw: float | None
    like: str | None
    max_kl: float | None
    tier: str | None
    as_fast_as: str | None
    target: str | os.PathLike[str]
    vram: str | int | None
    ram: str | int | None
    fit: bool
    context: int | None
    margin: str | int | None


@dataclass(frozen=True)
class Budget:
    """Made by `parse`. Exactly one field beside `text` and `target` is set."""

    text: str  # as a user would type it
    size: int | None = None
    bpw: float | None = None
    like: str | None = None
    max_kl: float | None = None
    tier: str | None = None
    as_fast_as: str | None = None
    target: Target = DISK
    hardware: Hardware | None = None

    @classmethod
    def parse(
        cls,
        size: str | int | None = None,
        bpw: float | None = None,
        like: str | None = None,
        max_kl: float | None = None,
        tier: str | None = None,
        as_fast_as: str | None = None,
        target: str | os.PathLike[str] = "disk",
        vram: str | int | None = None,
        ram: str | int | None = None,
        fit: bool = False,
        context: int | None = None,
        margin: str | int | None = None,
    ) -> Self:
        values = zip(_FLAGS, (size, bpw, like, max_kl, tier, as_fast_as, vram, ram, fit or None), strict=True)
        given = [flag for flag, value in values if value is not None]
        if len(given) != 1 and given != ["--vram", "--ram"]:
            found = f"{' and '.join(given)} cannot be used together" if given else "No budget was given"
            raise InputError(f"{found}. Give one, such as --size 250MB, --like Q4_K_M, --max-kl 0.01 or --fit.")
        device = read_target(target)
        if given[0] in ("--vram", "--ram", "--fit"):
            if device.batch > MAX_SLOTS:
                raise InputError(f"llama.cpp serves at most {MAX_SLOTS} sequences. Give a target with a smaller batch.")
            text, hardware = _hardware(*(this_machine() if fit else (vram, ram)), context, margin)
            return cls(text, target=device, hardware=hardware)
        if (context, margin) != (None, None):
            raise InputError(f"--context and --margin go with --vram, --ram or --fit, not {given[0]}. Drop them.")
        if tier is not None:
            return cls(f"--tier {(tier := known_tier(str(tier)))}", tier=tier, target=device)
        if as_fast_as is not None:
            return cls(f"--as-fast-as {(recipe := known_recipe(str(as_fast_as)))}", as_fast_as=recipe, target=device)
        if size is not None:
            return cls(f"--size {''.join((text := _typed(size)).split())}", size=parse_size(text), target=device)
        if bpw is not None:
            bits = _positive(bpw, "--bpw", "4.5")
            if bits > MAX_BPW:
                raise InputError(f"--bpw {bits:g} is over the limit of {MAX_BPW}. Give bits per weight, such as 4.5.")
            return cls(f"--bpw {bits}", bpw=bits, target=device)
        if like is not None:
            recipe = known_recipe(str(like))
            return cls(f"--like {recipe}", like=recipe, target=device)
        kl = _positive(max_kl, "--max-kl", "0.01")
        return cls(f"--max-kl {kl}", max_kl=kl, target=device)

    @classmethod
    def of(cls, text: str) -> Self:
        """The budget whose `text` this is."""
        given: dict[str, Any] = {flag.replace("-", "_"): value for flag, value in re.findall(r"--(\S+) +(\S+)", text)}
        return cls.parse(**{key: given[key] for key in given.keys() & BudgetOptions.__annotations__})

    @property
    def quantizes_cache(self) -> bool:
        return self.bpw is not None and self.target.context > 0

    def max_bytes(self, layout: Layout) -> int | None:
        """The ceiling on the whole file, if this budget sets one."""
        if self.bpw is not None and self.target == DISK:
            return layout.header_bytes + math.floor(Fraction(str(self.bpw)) * layout.parameters / 8)
        if self.like is not None:
            return stock_bytes(layout.stock, self.like)
        return tier_bytes(layout, self.tier) if self.tier else self.size


def _hardware(
    vram: str | int | None, ram: str | int | None, context: object, margin: str | int | None
) -> tuple[str, Hardware]:
    texts = {"--vram": vram, "--ram": ram, "--margin": margin}
    texts = {flag: _typed(value) for flag, value in texts.items() if value is not None}
    gpus = () if vram is None else tuple(parse_size(each) for each in _typed(vram).split("+"))
    if len(gpus) > MAX_GPUS:
        raise InputError(f"llama.cpp uses at most {MAX_GPUS} GPUs. Give --vram fewer.")
    if context is not None and not (re.fullmatch(r"[0-9]{1,9}", str(context)) and 0 < int(str(context)) <= MAX_CONTEXT):
        raise InputError(f"--context must be a whole number from 1 to {MAX_CONTEXT:,}, such as 32768, not {context!r}.")
    spare = MARGIN * bool(gpus)
    if margin is not None:
        spare = 0 if re.fullmatch(r"0+ *([KMGT]i?)?B?", _typed(margin), re.IGNORECASE) else parse_size(_typed(margin))
    if gpus and min(gpus) <= spare:
        raise InputError(
            f"--vram {vram} leaves nothing beside the margin of {spare / 2**20:,.0f} MiB for the GPU's driver. "
            "Give more, a smaller --margin, or --ram alone to run without a GPU."
        )
    words = [
        f"{flag} {''.join(str(value).split())}" for flag, value in (texts | {"--context": context}).items() if value
    ]
    tokens = None if context is None else int(str(context))
    return " ".join(words), Hardware(gpus, None if ram is None else parse_size(_typed(ram)), spare, tokens)


def _typed(size: str | int) -> str:
    return size.strip() if isinstance(size, str) else f"{size}B"


def parse_size(text: str) -> int:
    """Bytes, rounded down. What could be read in two ways is refused."""
    way_out = "Write it like 250MB, 1.5GB or 7.5GiB."
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InputError(f"{text!r} is not a size. {way_out}")
    number, unit = match.groups()
    if unit.lower() not in _UNITS:
        raise InputError(f"The unit of {text!r} is not one of B, KB, MB, GB, TB, KiB, MiB, GiB or TiB. {way_out}")
    if unit[:1].isupper() and unit.endswith("b"):
        raise InputError(f"{text!r} could mean bits or bytes. For bytes, write {number}{unit[:-1]}B.")
    scale = _UNITS[unit.lower()]
    # Only a count of bytes may group its digits: 1,500GB is one and a half in much of the world.
    if not re.fullmatch(r"\d+|\d{1,3}(,\d{3})+" if scale == 1 else r"\d*\.?\d+", number):
        raise InputError(f"The number in {text!r} is unclear. Use a point for decimals, and give a unit. {way_out}")
    size = math.floor(Fraction(number.replace(",", "")) * scale)
    if not unit and size < _SMALLEST_BARE_SIZE:
        raise InputError(f"{text!r} has no unit. {way_out}")
    if not 0 < size <= MAX_SIZE:
        raise InputError(f"{text!r} is not between 1 byte and {MAX_SIZE // 10**12} TB. {way_out}")
    return size


def _positive(value: object, flag: str, example: str) -> float:
    refusal = InputError(f"{flag} must be a number above zero, such as {example}, not {value!r}.")
    try:
        number = float(str(value))
    except ValueError:
        raise refusal from None
    if not 0 < number < math.inf:
        raise refusal
    return number


def rounded_up(numerator: float, denominator: int) -> str:
    """The ratio to four figures, never below its true value, so that it works when pasted back."""
    context = Context(prec=4, rounding=ROUND_CEILING)
    return f"{context.divide(Decimal(str(numerator)), denominator):f}"
