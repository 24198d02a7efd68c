"""Running a program on one matrix."""

from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from ..codes.bounds import FLOAT16, is_finite, largest
from ..codes.ggml import GGML
from ..errors import InputError
from ..planning.menus import is_program
from .control import check_names
from .curvature import Curvature
from .exact import offset
from .inputs import Change, Inputs, Summing, Sums
from .network import Matrix, Network
from .nodes import Product
from .rounding import finished
from .text import parse
from .word import Word, make

BATCH_TOKENS = 4096


def needs_data(program: Word) -> bool:
    return any(word.name == "fit_to" and word["data"] != "weights" for word in program.within())


def quantize_matrix(weight: Tensor | np.ndarray, inputs: Tensor | np.ndarray | None, program: str | Word) -> Tensor:
    """The float32 result of a program on `weight` [rows, columns]. `inputs` is [..., columns], or None for no data."""
    program, weight = parse(program), _numbers(weight, "weight")
    if weight.ndim != 2:
        raise InputError(f"The weight must be [rows, columns], not {list(weight.shape)}.")
    check_names(program, ["weight"])
    seen = {}
    if inputs is not None:
        x = _numbers(inputs, "inputs")
        if x.shape[-1:] != weight.shape[1:]:
            raise InputError(f"The inputs must be [..., {weight.shape[1]}] to suit the weight, not {list(x.shape)}.")
        seen = dict.fromkeys(("original", "changed"), Inputs(lambda: _summed(x.reshape(-1, x.shape[-1]))))
    elif needs_data(program):
        raise InputError(f"{program} is fitted to data. Give inputs, [tokens, {weight.shape[1]}].")
    # The matrix reads a gain of ones, so that a scale has somewhere to be folded.
    gain = Matrix(("one", "in"), torch.ones(1, weight.shape[1]), gain=True)
    matrices = program(
        Network({"gain": gain, "weight": Matrix(("in", "out"), weight.T.contiguous(), seen=seen)}, ("weight",))
    ).matrices
    product = unclipped(finished(matrices["weight"]), "the matrix")
    return checked(product.dense().contiguous() * matrices["gain"].values, "the matrix")


def unclipped(product: Product, name: str) -> Product:
    """Codes hold a float16 that would overflow at its largest value."""
    fields = (field for node in product.nodes for field in node.fields.values() if field.numel())
    if any(field.dtype == torch.float16 and largest(field) == FLOAT16.max for field in fields):
        raise InputError(
            f"The values of {name} are too large for the float16 that the program stores. Use wider scales or floats."
        )
    return product


def checked(dense: Tensor, name: str) -> Tensor:
    if not is_finite(dense):
        raise InputError(f"The program leaves NaN or infinity in {name}. Use wider scales, or more damping.")
    return dense


def encode(
    program: str,
    weight: Tensor,
    curvature: Curvature | None,
    tries: int,
    cross: Tensor | None = None,
    descents: int = 0,
    centred: bool = False,
) -> Product:
    """One of the compiler's options: a type's name, or a user's program. The result is on the CPU.

    For ggml's types, products run where H is. `cross` is Σ (wanted output − weight·x)·xᵀ, [rows, columns], over the
    inputs x that H was summed on. If the rows are `centred`, a native code stores their mean apart.
    """
    word = _option(program, tries, curvature is not None, descents)
    if program not in GGML:
        curvature, cross = curvature and curvature.on_cpu(), None if cross is None else cross.cpu()
        word = offset() >> word if centred else word
    if curvature is None and needs_data(word):
        raise InputError(f"{program} is fitted to data. Drop --calibration none, or use a method such as rtn.")
    weight = weight.to(curvature.h.device if curvature else "cpu")
    seen = dict.fromkeys(("original", "changed"), _Measured(curvature, cross)) if curvature else {}
    network = word(Network({"weight": Matrix(("in", "out"), weight.float().T, "bf16", seen)}, ("weight",)))
    return finished(network.matrices["weight"])


@lru_cache(maxsize=256)
def program_bytes(program: str, rows: int, columns: int) -> int:
    """What a user's program stores for a matrix of this shape, found by running it on a random one."""
    if other := next((w.name for w in parse(program).within() if w.name in ("on", "each", "fold", "epsilon")), None):
        raise InputError(f"A program on the menu sees one matrix, so {program} cannot use {other}. Use `lamq run`.")
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    return encode(program, weight, Curvature(torch.linspace(1, 2, columns).diag(), 1), 1).bytes


@lru_cache(maxsize=8 * len(GGML))
def _option(name: str, tries: int, calibrated: bool, descents: int) -> Word:
    if is_program(name):
        return parse(name)
    return make(name, tries, calibrated, descents) if name in GGML else make(name, calibrated)


class _Measured(Inputs):
    """Inputs that the compiler has summed already, and chosen a damping for."""

    def __init__(self, curvature: Curvature, cross: Tensor | None) -> None:
        self.curvature, self._cross, self._factors, self._drift = curvature, cross, {}, None

    @cached_property
    def sums(self) -> Sums:
        """The tokens are gone, so others with the same H stand in for them."""
        h, factor = self.curvature.h, self.curvature.sorted_factor(None)[1]
        return Sums(h, h.diagonal().sqrt(), factor.upper * factor.cost.sqrt())

    def cross(self, weights: Tensor) -> Tensor | None:
        return self._cross

    def through(self, change: Change, diagonal: bool = False, name: object = None) -> Inputs:
        if name is None:
            return super().through(change, diagonal)
        return _Measured(self.curvature.turned(name, change), None)


def _summed(x: Tensor) -> Sums:
    summing = Summing(x.shape[1], len(x))
    for batch in x.split(BATCH_TOKENS):
        summing.add(batch)
    return summing.sums()


def _numbers(value: object, what: str) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        with np.errstate(over="ignore"):
            value = torch.from_numpy(np.array(value, np.float32, order="C"))
    if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided or not value.numel():
        raise InputError(f"The {what} must be a torch or numpy array of real numbers, and not empty.")
    value = value.detach().to("cpu", torch.float32)
    if not is_finite(value):
        raise InputError(f"There is NaN or infinity in the {what}, taken as float32. Check where they came from.")
    return value
