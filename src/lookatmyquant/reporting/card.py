"""A ladder's model card, with the front matter that the Hugging Face hub reads."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from ..planning.memory.hardware import MARGIN
from ..planning.recipes.tiers import TIERS
from ..planning.stored import VERSION
from .curve import Point, draw
from .ladder import Rung, Verdict
from .wording import in_bytes, one_line, rounded

CARD, CURVE = "README.md", "curve.png"
INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
MEMORIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)  # GiB

# What could start markup, a link or an emoji. An underscore inside a word cannot.
_MARKUP = re.compile(r"[\\`*\[\]<>|#~&!$@{}]|:(?! )|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])", re.IGNORECASE)


@dataclass(frozen=True)
class Card:
    model: str  # its hub id, or its folder's name
    revision: str | None  # on the hub
    fields: Mapping[str, Any]  # of the original's card
    rungs: Sequence[Rung]  # by rising size
    left_out: Mapping[str, str]
    verdict: Verdict
    texts: Sequence[str]  # what it was scored on
    ladder_command: Sequence[str]
    eval_command: Sequence[str]

    def write(self, folder: Path) -> list[Path]:
        """The page and its image."""
        curves = {"These files": [Point(rung.bytes, rung.kl, rung.name) for rung in self.rungs]}
        if not self.verdict.remembered:  # or they were scored on other text
            rival = "llama-quantize" if self.verdict.by_llama_quantize else "Stock layout, our encoder"
            curves[rival] = [Point(file.bytes, file.kl, file.name) for file in self.verdict.stock]
        draw(folder / CURVE, {one_line(self.model): curves})
        (folder / CARD).write_text(self.text(), encoding="utf-8", newline="\n")
        return [folder / CURVE, folder / CARD]

    def text(self) -> str:
        loader = PackageLoader(__package__, "")
        templates = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        templates.filters |= {"text": _text, "url": quote, "shell": _shell, "size": in_bytes, "layout": _layout}
        templates.filters["rounded"] = rounded
        more = {"front": self._front_matter(), "picks": picks(self.rungs), "tiers": TIERS, "version": VERSION}
        return templates.get_template("card.md.jinja").render(**vars(self), **more, curve=CURVE)

    def _front_matter(self) -> str:
        inherited = {key: value for key in INHERITED if _is_words(value := self.fields.get(key))}
        base = {"base_model": one_line(self.model), "base_model_relation": "quantized"} if self.revision else {}
        tags = {"tags": ["gguf", "llama.cpp", "lookatmyquant"]}
        return yaml.safe_dump(inherited | base | tags, sort_keys=False, width=10_000)


def picks(rungs: Sequence[Rung]) -> dict[int, list[str | None]]:
    """By GiB of memory, wherever the answer changes: the largest rung that fits at each context."""
    rows: dict[int, list[str | None]] = {}
    for size in MEMORIES:
        room = size * 2**30 - MARGIN
        row = [next((r.name for r in reversed(rungs) if r.memory[n] <= room), None) for n in rungs[0].memory]
        if any(row) and row not in rows.values():
            rows[size] = row
    return rows


def _is_words(value: object) -> bool:
    return bool(value) and all(isinstance(word, str) for word in (value if isinstance(value, list) else [value]))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _shell(words: Sequence[str]) -> str:
    return shlex.join(map(one_line, words))


def _layout(rung: Rung) -> str:
    whole = sum(total.weights for total in rung.types.values())
    shares = sorted(((total.weights / whole, kind) for kind, total in rung.types.items()), reverse=True)
    return ", ".join(f"{kind} {share:.0%}" for share, kind in shares if share > 0.005)
