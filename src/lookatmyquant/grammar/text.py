"""Reading a program from text. Python's parser gives the tree, and nothing in it is ever run."""

import ast
import warnings
from typing import Any

from ..errors import InputError
from ..planning.names import nearest
from . import methods as methods  # defines every word
from .word import WORDS, Word, as_program, make

MAX_CHARACTERS = 10_000
MAX_DEPTH = 16
MAX_STEPS = 1000  # once methods are spelled out
CONSTANTS = {"true": True, "false": False, "none": None}


def parse(text: str | Word) -> Word:
    """A program, such as `gptq(bits=3, group=32)`. Words may be in any letter case, and `()` may be left off."""
    program = as_program(text if isinstance(text, Word) else read(text))
    if sum(1 for _ in program.within()) > MAX_STEPS:
        raise InputError(f"The program has more than the limit of {MAX_STEPS} steps. Shorten it.")
    return program


def read(text: str) -> Any:
    """The word, of any kind, or the plain value that `text` spells."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"A program is text, such as 'gptq(bits=4, group=32)', not {text!r:.80}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The program is longer than the limit of {MAX_CHARACTERS} characters. Shorten it.")
    lines = ["(", *text.removeprefix("\ufeff").splitlines(), ")"]  # in brackets, it may take several lines
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("\n".join(lines), mode="eval")
        if tree.body.lineno == 1:  # the text has closed those brackets itself, or is a bare list
            raise SyntaxError
    except SyntaxError as error:
        row = min(max(error.lineno or 0, 2), len(lines) - 1)
        column = (error.offset or 1) - 1 if row == error.lineno else len(lines[row - 1])
        advice = "Check its brackets and quotes, and join steps with >>."
        raise InputError(_pointed(f"The program cannot be read. {advice}", lines[row - 1], column)) from None
    except (ValueError, RecursionError, MemoryError):
        raise InputError("The program is nested too deeply, or is not plain text. Simplify it.") from None
    return _value(tree.body, lines, 0)


def _value(node: ast.expr, lines: list[str], depth: int) -> Any:
    def refuse(message: object, at: ast.expr = node) -> InputError:
        line = lines[at.lineno - 1]
        return InputError(_pointed(str(message), line, len(line.encode()[: at.col_offset].decode(errors="ignore"))))

    if depth > MAX_DEPTH:
        raise refuse(f"The program is nested more than {MAX_DEPTH} deep. Simplify it.")
    match node:
        case ast.Constant(int() | float() | str() | None as value) if not isinstance(value, int) or value < 2**64:
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)) if number < 2**64:
            return -number
        case ast.Tuple(items) | ast.List(items):
            return tuple(_value(item, lines, depth + 1) for item in items)
        case ast.Name(name) if name.lower() in CONSTANTS:
            return CONSTANTS[name.lower()]
        case ast.BinOp(op=ast.RShift()):
            program = None
            for link in _links(node):
                step = _value(link, lines, depth + 1)
                try:
                    program = program >> step if program else as_program(step)
                except InputError as error:
                    raise refuse(error, link) from None
            return program
        case ast.Name(name) | ast.Call(ast.Name(name)):
            known = {word.lower(): word for word in WORDS}
            if name.lower() not in known:
                hint = nearest(name.lower(), known) or " Put text in quotes; docs/grammar.md lists the words."
                raise refuse(f"{name!r:.80} is not a word.{hint}")
            call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
            arguments = [_value(argument, lines, depth + 1) for argument in call.args]
            named = {(each.arg or "**").lower(): _value(each.value, lines, depth + 1) for each in call.keywords}
            if len(named) < len(call.keywords):
                raise refuse(f"{name} is given the same argument twice. Remove one.")
            try:
                return make(known[name.lower()], *arguments, **named)
            except InputError as error:
                raise refuse(error) from None
    raise refuse("A program holds only words, numbers of ordinary size, text in quotes and lists, joined by >>.")


def _links(node: ast.expr) -> list[ast.expr]:
    links = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.RShift):
        links.append(node.right)
        node = node.left
    return [node, *reversed(links)]


def _pointed(message: str, line: str, column: int) -> str:
    start = max(0, column - 50)
    shown = "".join(character if character.isprintable() else " " for character in line[start : start + 100])
    return f"{message}\n    {shown}\n    {' ' * (column - start)}^"
