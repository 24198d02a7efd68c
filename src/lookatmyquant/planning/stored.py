"""Profiles, plans and priors as versioned JSON files."""

import json
import re
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import ValidationError

from ..errors import InputError
from ..files import read_text, replacing
from .values import Sparing, Value

FORMAT = 2
VERSION = version("lookatmyquant")
MAX_FILE_BYTES = 2**29
_MAKERS = {"profile": "lamq measure", "plan": "lamq plan", "prior": "lamq prior"}


class Stored(Sparing):
    optional = (
        "rewrite",
        "caches",
        "native",
        "target",
        "price",
        "cache",
        "flags",
        "memory",
        "measured",
        "guessed",
        "version",
    )
    format: Literal[1, 2] = 2  # 2 only adds fields
    kind: str

    def save(self, path: Path | str) -> None:
        with replacing(Path(path)) as unfinished:
            unfinished.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8", newline="\n")


S = TypeVar("S", bound=Stored)


def load(cls: type[S], path: Path, max_bytes: int = MAX_FILE_BYTES) -> S:
    kind = cls.model_fields["kind"].default
    remake = f"make a new {kind} with `{_MAKERS[kind]}`"
    try:
        text = read_text(path, max_bytes)
    except InputError as error:
        if path.suffix.lower() in (".gguf", ".lamq", ".safetensors") and path.is_file():
            raise InputError(f"{path} is a model file, not a {kind}. Make a {kind} with `{_MAKERS[kind]}`.") from error
        raise
    if not re.search(rf'(?i)"kind"\s*:\s*" *({"|".join(_MAKERS)})', text):  # parsing a data set would take gigabytes
        raise InputError(f"{path} is cut short or is not a {kind}. Give a file written by `{_MAKERS[kind]}`.")
    # The standard parser goes first because pydantic's lets a repeated key pass, and minds letter case.
    try:
        text = json.dumps(document := json.loads(text, object_pairs_hook=partial(_members, _fields(Value))))
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is cut short or is not valid JSON: {reason}. Correct it, or {remake}.") from error
    _check_heading(document, kind, path)
    try:
        return cls.model_validate_json(text, strict=True)
    except ValidationError as error:
        raise InputError(f"{path} is not a valid {kind}: {first_fault(error)}. Correct it, or {remake}.") from error


def _fields(cls: type[Value]) -> set[str]:
    return set(cls.model_fields).union(*map(_fields, cls.__subclasses__()))


def _members(fields: set[str], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        key = key.lower() if key.lower() in fields else key
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value.strip().lower() if key in ("kind", "effort") and isinstance(value, str) else value
    return members


def _check_heading(document: object, kind: str, path: Path) -> None:
    heading = document if isinstance(document, dict) else {}
    found, version = heading.get("kind"), heading.get("format")
    if found not in tuple(_MAKERS):
        raise InputError(f"{path} is not a {kind}. Give a file written by `{_MAKERS[kind]}`.")
    if found != kind:
        raise InputError(f"{path} is a {found}, not a {kind}. Give a file written by `{_MAKERS[kind]}`.")
    if type(version) is not int:
        raise InputError(f'{path} is not a {kind}: its "format" must be a whole number, such as {FORMAT}. Correct it.')
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, and this version reads up to {FORMAT}. Upgrade lookatmyquant.")


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = " > ".join(map(str, fault["loc"]))
    message = fault["msg"].removeprefix("Value error, ")
    return f"at {place!r}, {message[0].lower()}{message[1:]}" if place else message
