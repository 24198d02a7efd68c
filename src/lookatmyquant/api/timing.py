"""`bench`, which needs llama-bench and not torch."""

import json
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import BaseModel

from ..errors import InputError
from ..files import replacing, temporary_folder
from ..formats.synthetic import timed_weights, write_synthetic
from ..planning.menus import GGUF_MENU, bits_of
from ..planning.names import known_name
from ..progress import track
from .arguments import PathLike, as_count, as_output, as_path
from .summaries import Grid

FILE_BYTES = 2**28  # of each type: more than a processor's or a GPU's caches hold
ROUND_SECONDS, ROUNDS, MOST_TOKENS = 0.25, 4, 256
TIMEOUT = 1800
LEAST_INNER = 32  # in the file that gives a token's fixed cost


class Timings(BaseModel):
    path: str
    device: str
    nanoseconds: dict[str, float]  # for a thousand weights, by type

    def summary(self) -> Iterator[str | Grid]:
        yield f"Wrote {self.path}: {len(self.nanoseconds)} types on {self.device}"
        yield Grid(
            ["Type", "Bits", "Billion weights a second", "GB a second"],
            [
                (kind, f"{bits_of(kind):.2f}", f"{1000 / time:.2f}", f"{125 * bits_of(kind) / time:.2f}")
                for kind, time in sorted(self.nanoseconds.items(), key=lambda item: item[1])
            ],
        )
        yield "Next: give it as --target, with --as-fast-as Q4_K_M or another recipe"


def bench(
    output: PathLike,
    *,
    llama_bench: PathLike | None = None,
    types: str | Iterable[str] | None = None,
    threads: int | None = None,
) -> Timings:
    """Time each GGUF type in this machine's llama.cpp, and write a target that holds the result."""
    names = GGUF_MENU if types is None else [types] if isinstance(types, str) else types
    if not (kinds := list(dict.fromkeys(known_name(str(name), GGUF_MENU, "a GGUF type") for name in names))):
        raise InputError("The list of types is empty. Name one, or leave it out to time them all.")
    options = [] if threads is None else ["-t", str(as_count(threads, "--threads", 1, 512))]
    if not (program := shutil.which(wanted := "llama-bench" if llama_bench is None else as_path(llama_bench))):
        raise InputError(f"Cannot find the program {wanted}. Install llama.cpp, or give its path with --llama-bench.")
    path, command = as_output(output, ".toml", [Path(program)]), [str(Path(program).absolute()), *options]
    with temporary_folder() as folder:
        fixed, device = _token_time(command, folder, "Q8_0", LEAST_INNER)
        times = {}
        for kind in track(kinds, "Timing"):
            inner = 256 * -(-8 * FILE_BYTES // round(bits_of(kind) * timed_weights(256)))
            if (time := _token_time(command, folder, kind, inner)[0] - fixed) <= 0:
                raise InputError(f"{kind} ran as fast as a file with no weights. Try again when the machine is idle.")
            times[kind] = 1000 * time / timed_weights(inner)
    with replacing(path) as partial:
        partial.write_text(_target(times, device), encoding="utf-8", newline="\n")
    return Timings(path=str(path), device=device, nanoseconds=times)


def _token_time(command: list[str], folder: Path, kind: str, inner: int) -> tuple[float, str]:
    """In nanoseconds, in the fastest round; and what it ran on."""
    try:
        write_synthetic(folder / "timed.gguf", kind, inner)
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Free some space, or set TMPDIR.") from error
    rough, _ = _run(command, folder, kind, 1, 1)
    return _run(command, folder, kind, max(1, min(MOST_TOKENS, round(1e9 * ROUND_SECONDS / rough))), ROUNDS)


def _run(command: list[str], folder: Path, kind: str, tokens: int, rounds: int) -> tuple[float, str]:
    # llama-bench would split a folder's name at its commas.
    words, log = [*command, "-m", "timed.gguf", "-p", "0", "-n", str(tokens), "-r", str(rounds), "-o", "json"], ""
    try:
        done = subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
        log = " ".join(done.stderr.decode(errors="replace").split())[-200:]
        [result] = json.loads(done.stdout.decode(errors="replace"))
        device = result.get("gpu_info") or f"{result['cpu_info']}, -t {result['n_threads']}"
        return max(1, min(result["samples_ns"])) / tokens, str(device)
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{command[0]} could not time {kind} ({log or error}). Update llama.cpp, or leave it out with --types."
        ) from error


def _target(times: dict[str, float], device: str) -> str:
    """The type that reads the most bits a second sets what a bit costs. The rest of each time is its operations."""
    rate = max(bits_of(kind) / time for kind, time in times.items())
    lines = [f"# Timed by `lamq bench` on {json.dumps(device)}", "timed = true", "bits_per_operation = 1", ""]
    lines += ["[operations]", *(f"{kind} = {max(0, time * rate - bits_of(kind)):.3f}" for kind, time in times.items())]
    return "\n".join(lines) + "\n"
