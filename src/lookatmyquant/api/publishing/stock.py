"""llama.cpp's own layouts: as its program writes them, or as plans for our encoder."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

import torch

from ...errors import InputError
from ...planning import Budget, Plan, Profile, stock_types
from ...planning.budget import MAX_BPW
from ...planning.recipes.overrides import overrides_text
from ..parts import plan_parts

QUANTIZER = "llama-quantize"


def llama_quantize(original: Path, imatrix: Path, recipe: str, path: Path, types: Mapping[str, str] = {}) -> None:
    """Write straight to `path`, from the 16-bit file. Any `types` take the place of the recipe's."""
    options = [word for line in overrides_text(types).split() for word in ("--tensor-type", line)]
    files = [os.fspath(file.absolute()) for file in (imatrix, original, path)]
    command = [QUANTIZER, "--imatrix", files[0], *options, *files[1:], recipe, str(torch.get_num_threads())]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    except OSError as error:
        raise InputError(f"Cannot run {QUANTIZER}: {error.strerror}. Install llama.cpp, and put it on PATH.") from None
    except subprocess.CalledProcessError as error:
        said = " ".join(error.stdout.decode(errors="replace").splitlines()[-2:])[-300:]
        raise InputError(f"{QUANTIZER} could not make {recipe}: {said!r}. Try another build of llama.cpp.") from None


def stock_plan(profile: Profile, recipe: str, split_size: int | None = None) -> Plan:
    """A piece whose values are too large for its stock type takes the next larger one that can hold them."""
    types = stock_types(profile.layout, recipe)
    sizes = {piece.name: piece.bytes_as(types[piece.name]) for piece in profile.layout.pieces}
    options = {
        name: (min(menu, key=lambda o: (o.program != types[name], o.bytes < sizes[name], o.bytes)),)
        for name, menu in profile.options.items()
    }
    plan = plan_parts(profile.model_copy(update={"options": options}), Budget.parse(bpw=MAX_BPW), (), split_size)
    return plan.model_copy(update={"budget": f"--like {recipe}", "like": recipe, "max_bytes": None})
