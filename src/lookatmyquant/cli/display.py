"""Results on standard output, for people or as JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel
from rich.cells import cell_len

from ..api.replies import Reply
from ..api.results import Built, Imatrix, Ran, Written, with_error
from ..api.summaries import Summarised, command_line
from ..formats.inspection import Inspection, Total
from ..planning import Plan, Profile
from ..reporting.wording import in_bytes, one_line
from .streams import encodable

LONGEST_VALUE = 80  # characters of a metadata value; --json has the rest


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name or a file's string cannot drive the terminal."""
    return "\n".join(map(one_line, text.split("\n")))


def show(result: BaseModel, output: str | None, as_json: bool) -> None:
    if as_json:
        # Profiles and plans are on disk; their bulk would bury the summary.
        fields = result.model_dump(
            mode="json", exclude={"calibration", "layout", "options", "caches", "rewrite", "measured"}
        )
        fields = json.loads(json.dumps(fields), parse_constant=lambda _: None)  # JSON has no NaN or infinity
        print(json.dumps({"path": output} | fields if output else fields))
        return
    for part in _parts(result, output or ""):
        print(encodable(part))


def _parts(result: BaseModel, output: str) -> Iterable[str]:
    match result:
        case Summarised():
            yield from (_cell(part) if isinstance(part, str) else _table(*part) for part in result.summary())
        case Written():
            if isinstance(result, Ran):
                yield from (printable(step) + "\n" for step in result.steps)
                yield _cell(f"{result.program}: {result.matrix_bits_per_weight:.3f} bits per weight in the layers")
            yield _cell(f"Wrote {result.path}: {_size(result.bytes)}, {result.bits_per_weight:.3f} bits per weight")
            yield from _split(result.parts)
            yield _types(result.types)
            if isinstance(result, Built):
                yield f"Predicted KL  {_predicted(result.predicted_kl, result.guessed)}"
                yield f"Measured KL   {with_error(result.measured_kl, result.measured_kl_error)} on held-out text"
                yield from _machine(result.cache, result.memory)
                yield f"Run it        {_command(result.command)}"
        case Reply():
            yield ""  # the text has been streamed, and this ends its line
        case Imatrix():
            yield _cell(f"Wrote {result.path}: an importance matrix of {result.tokens:,} tokens")
        case Profile():
            yield _cell(f"Wrote {output}: {len(result.options)} pieces of {result.model.name}")
            budget = ("--bpw", "4") if result.layout.native else ("--like", "Q4_K_M")
            yield f"Next: {_command(['lamq', 'plan', output, *budget, '-o', 'plan.json'])}"
        case Plan():
            yield _cell(f"Wrote {output}: a plan for {_size(result.bytes)}")
            yield _table(["Type", "Pieces"], Counter(result.pieces.values()).most_common())
            yield f"Predicted KL  {_predicted(result.predicted_kl, result.guessed)}"
            yield from _machine(Counter(result.cache.values()), result.memory)
            name = "model.lamq" if result.native else "model.gguf"
            yield f"Next: {_command(['lamq', 'build', output, '-o', name])}"
            yield from [f"Then: {_command(result.command(name, True))}"] if result.flags else []
        case Inspection():
            yield _cell(f"{result.path}: {_size(result.bytes)}, {result.bits_per_weight:.3f} bits per weight")
            yield from _split(result.parts)
            yield _table(["Key", "Value"], [(k, str(v)[:LONGEST_VALUE]) for k, v in result.metadata.items()], names=2)
            rows = [(t.name, t.type, " x ".join(map(str, t.shape)), f"{t.bytes:,}") for t in result.tensors]
            yield _table(["Tensor", "Type", "Shape", "Bytes"], rows, names=2)
            yield _types(result.types)


def _machine(cache: Mapping[str, int], memory: Mapping[str, int]) -> Iterable[str]:
    if cache:
        yield _cell("Cache         " + ", ".join(f"{kind} ({count})" for kind, count in sorted(cache.items())))
    if memory:
        yield _cell("Memory        " + ", ".join(f"{place} {size / 2**20:,.0f} MiB" for place, size in memory.items()))


def _split(parts: Sequence[str]) -> Iterable[str]:
    return (_cell(f"Part {number} of {len(parts)}: {part}") for number, part in enumerate(parts, 1))


def _types(types: Mapping[str, Total]) -> str:
    rows = [
        (name, t.tensors, f"{t.weights:,}", f"{t.bytes:,}", f"{t.bits_per_weight:.2f}") for name, t in types.items()
    ]
    return _table(["Type", "Tensors", "Weights", "Bytes", "Bits"], rows)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], names: int = 1) -> str:
    """The first `names` columns are text, and the rest are figures. rich's tables take a second for 1,000 rows."""
    columns = []
    for i, column in enumerate(zip(headings, *rows, strict=True)):
        cells = list(map(_cell, column))
        width = max(map(cell_len, cells))
        gaps = ((cell, " " * (width - cell_len(cell))) for cell in cells)
        columns.append([cell + gap if i < names else gap + cell for cell, gap in gaps])
    return "\n".join(f" {'  '.join(row)} " for row in zip(*columns, strict=True))


def _cell(value: object) -> str:
    return one_line(str(value))


def _command(words: Sequence[str]) -> str:
    return _cell(command_line(words))


def _size(size: int) -> str:
    return f"{size:,} bytes ({in_bytes(size)})"


def _predicted(kl: float | None, guessed: bool) -> str:
    return "unknown without calibration" if kl is None else f"{kl:.5f}" + ", a guess" * guessed
