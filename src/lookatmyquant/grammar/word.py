"""Words, and how they join. A program is one word, or several joined by `>>`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, wraps
from types import GenericAlias
from typing import Annotated, Any, Concatenate, Literal, ParamSpec, get_args

from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError

from ..errors import InputError
from ..planning.names import nearest

Kind = Literal["type", "exact", "lossy", "control", "options", "method"]
Arguments = ParamSpec("Arguments")
CHAIN = ">>"


@dataclass(frozen=True)
class Definition:
    kind: Kind
    meaning: Callable[..., Any]
    signature: inspect.Signature  # as a program calls it
    checks: dict[str, TypeAdapter[Any]]  # of each argument, in a tuple, since pydantic takes no config for a dataclass


WORDS: dict[str, Definition] = {}


@dataclass(frozen=True, repr=False)
class Word:
    """A word with its arguments, already checked. Its `repr` is its text form."""

    name: str
    arguments: tuple[tuple[str, Any], ...]

    @property
    def kind(self) -> Kind:
        return "control" if self.name == CHAIN else WORDS[self.name].kind

    @cached_property
    def value(self) -> Any:
        """A type's code, a method's program, or a list of options."""
        return WORDS[self.name].meaning(**dict(self.arguments))

    @cached_property
    def steps(self) -> tuple["Word", ...]:
        """The verbs and control words to run in turn, with every method spelled out."""
        if self.name == CHAIN:
            return tuple(step for link in self._links for step in link.steps)
        return self.value.steps if self.kind == "method" else (self,)

    def __call__(self, network: Any) -> Any:
        """The network, rewritten."""
        for step in self.steps:
            network = WORDS[step.name].meaning(network, **dict(step.arguments))
        return network

    def __getitem__(self, argument: str) -> Any:
        return dict(self.arguments)[argument]

    def __rshift__(self, other: "Word") -> "Word":
        return Word(CHAIN, (("links", as_program(self)._links + as_program(other)._links),))

    def __repr__(self) -> str:
        if self.name == CHAIN:
            return f" {CHAIN} ".join(map(repr, self._links))
        parts = []
        for (name, value), parameter in zip(
            self.arguments, WORDS[self.name].signature.parameters.values(), strict=True
        ):
            if parameter.default is parameter.empty:
                parts.append(repr(value))
            elif value != parameter.default or self.kind in ("type", "method"):  # files must outlive today's defaults
                parts.append(f"{name}={value!r}")
        return f"{self.name}({', '.join(parts)})"

    def changed(self, **arguments: Any) -> "Word":
        return make(self.name, **dict(self.arguments) | arguments)

    def within(self) -> Iterator["Word"]:
        """Every step, those inside control words included."""
        for step in self.steps:
            yield step
            for _, value in step.arguments:
                for inner in value if isinstance(value, tuple) else [value]:
                    if isinstance(inner, Word):
                        yield from inner.within()

    @property
    def _links(self) -> tuple["Word", ...]:
        return self["links"] if self.name == CHAIN else (self,)


def as_program(value: object) -> Word:
    if not isinstance(value, Word) or value.kind == "options":
        raise InputError(f"{value!r:.80} is not a step. Give a method or a verb, such as rtn(bits=4).")
    if value.kind == "type":
        raise InputError(f"{value} is a type, not a step. Use it inside a verb, such as restrict({value.name}(...)).")
    return value


def of_kind(kind: Kind, example: str) -> PlainValidator:
    def check(value: object) -> Word:
        if not isinstance(value, Word) or value.kind != kind:
            raise ValueError(f"should be a word such as {example}")
        return value

    return PlainValidator(check)


Program = Annotated[Word, PlainValidator(as_program)]
Type = Annotated[Word, of_kind("type", "integers(4)")]


def make(name: str, /, *arguments: Any, **named: Any) -> Word:
    """The word `name` with these arguments, or an InputError that says which is wrong."""
    definition = WORDS[name]
    known = list(definition.signature.parameters)
    usage = f"It takes {', '.join(known) or 'no arguments'}."
    if unknown := [key for key in named if key not in known]:
        raise InputError(f"{name} has no argument {unknown[0]!r:.80}.{nearest(unknown[0], known)} {usage}")
    try:
        bound = definition.signature.bind(*arguments, **named)
    except TypeError as error:
        raise InputError(f"{name}: {error}. {usage}") from None
    bound.apply_defaults()
    word = Word(name, tuple((key, _checked(name, key, value)) for key, value in bound.arguments.items()))
    if definition.kind in ("type", "options", "method"):
        _ = word.value  # these refuse arguments that do not go together
    return word


def _checked(name: str, key: str, value: Any) -> Any:
    definition = WORDS[name]
    choices = _choices(definition.signature.parameters[key].annotation) if isinstance(value, str) else []
    value = next((choice for choice in choices if choice.lower() == value.lower()), value)
    try:
        return definition.checks[key].validate_python((tuple(value) if isinstance(value, list) else value,))[0]
    except ValidationError as error:
        faults = (fault["msg"].removeprefix("Value error, ").removeprefix("Input ") for fault in error.errors())
        hint = nearest(value.lower(), choices) if isinstance(value, str) else ""
        reason = "; or ".join(dict.fromkeys(faults)).rstrip(".")
        raise InputError(f"{name} cannot take {key}={value!r:.80}: {reason}.{hint}") from None


def _choices(annotation: object) -> list[str]:
    """The texts that an argument may be, those inside a union included."""
    return [annotation] if isinstance(annotation, str) else [x for part in get_args(annotation) for x in _choices(part)]


def define(kind: Kind, name: str, meaning: Callable[..., Any]) -> Callable[..., Word]:
    parameters = list(inspect.signature(meaning).parameters.values())[kind in ("exact", "lossy", "control") :]
    strict = ConfigDict(strict=True, allow_inf_nan=False)
    types: dict[str, Any] = {parameter.name: GenericAlias(tuple, parameter.annotation) for parameter in parameters}
    checks = {key: TypeAdapter[Any](type, config=strict) for key, type in types.items()}
    WORDS[name] = Definition(kind, meaning, inspect.Signature(parameters), checks)
    return wraps(meaning)(lambda *arguments, **named: make(name, *arguments, **named))


def verb(kind: Kind) -> Callable[[Callable[Concatenate[Any, Arguments], Any]], Callable[Arguments, Word]]:
    """Make a word of a function that takes a network, then the word's arguments, and gives a network."""
    return lambda meaning: define(kind, meaning.__name__, meaning)


def term(kind: Kind) -> Callable[[Callable[Arguments, Any]], Callable[Arguments, Word]]:
    """Make a word of a function that takes the word's arguments and gives its value."""
    return lambda meaning: define(kind, meaning.__name__, meaning)
