"""What a model's GGUF file holds, whatever the types of its tensors."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, Keys

from ..errors import InputError
from ..model.checkpoint import HEAD, mtp_layers
from ..model.equivalent import Equivalent
from ..model.source import Source
from ..planning.recipes.stock import left_alone
from ..progress import say, warn
from .bases import mapping
from .bases.base import MAKE, open_base
from .bases.matching import layer_of, match
from .families import FAMILIES
from .families.family import Family
from .header import Metadata
from .mtp import mtp_names
from .slot import EMBEDDING, FUSED, Slot, halves, listed, safe_type
from .split import Gguf
from .tensors import checksum
from .vocabulary import corrections, tokenizer_metadata

IN_FLOAT = ("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d")  # routers, and the kernels that llama.cpp needs in F32
REWRITES = "lookatmyquant.rewrites"
CARD_FIELDS = {
    "license": Keys.General.LICENSE,
    "license_name": Keys.General.LICENSE_NAME,
    "license_link": Keys.General.LICENSE_LINK,
}
SAMPLING: dict[str, tuple[str, Any]] = {  # llama.cpp takes these as its defaults
    "temperature": (Keys.General.SAMPLING_TEMP, np.float32),
    "top_k": (Keys.General.SAMPLING_TOP_K, np.int32),
    "top_p": (Keys.General.SAMPLING_TOP_P, np.float32),
    "min_p": (Keys.General.SAMPLING_MIN_P, np.float32),
}
OF_ANOTHER_FILE = (mapping.KEY, "quantize.imatrix.", Keys.General.UUID)  # how keys about a base's own tensors start


@dataclass(frozen=True)
class Contents:
    metadata: Metadata
    slots: tuple[Slot, ...]
    constants: dict[str, np.ndarray]
    unread: frozenset[str] = frozenset()  # tensors that others' files may hold and that change nothing
    base: Gguf | None = None  # which then holds the constants, and the metadata that is written
    copied: dict[str, int] = field(default_factory=dict)  # the checksums of its constants that the model runs
    mapping: bytes = b""  # all that matching it found
    corrections: Metadata = field(default_factory=dict)  # to its metadata

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(key.format(arch=self.metadata[Keys.General.ARCHITECTURE]), default)


@lru_cache(maxsize=2)  # planning, writing and reading back all ask, and a large vocabulary takes a second
def gguf_contents(source: Source) -> Contents:
    """Refuses a model that llama.cpp would not run as transformers does. Reads weights only to match a base."""
    if source.base:
        return _of_base(open_base(source.base), source)
    config = source.config
    if config.model_type not in FAMILIES:
        raise InputError(
            f"{source.name} is a {config.model_type} model, which needs a base: make a 16-bit GGUF file of it with "
            f"llama.cpp's convert_hf_to_gguf.py, and give that with --base. These need none: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[config.model_type](config)
    for key, value in family.metadata.items():
        if isinstance(value, int | float) and not 0 <= value < 2**32:
            raise InputError(f"The config of {source.name} gives {key.split('.')[-1]} as {value}. Correct config.json.")
    vocabulary, settings = tokenizer_metadata(source), family.metadata
    names = _names(source, family)
    slots = [Slot(name, (), values.shape) for name, values in family.constants.items()]
    slots += [slot for parameter, name in names.items() for slot in _slots(source, family, parameter, name)]
    if source.mtp:
        more = mtp_layers(config)
        settings = settings | {
            Keys.LLM.BLOCK_COUNT: config.num_hidden_layers + more,
            Keys.LLM.NEXTN_PREDICT_LAYERS: more,
        }
        for name, parameter in mtp_names(source, names).items():
            slots += [replace(s, fixed=s.fixed or safe_type(s.shape)) for s in _slots(source, family, parameter, name)]
    architecture = gguf.MODEL_ARCH_NAMES[family.architecture]
    metadata: Metadata = {
        Keys.General.ARCHITECTURE: architecture,
        **_description(source),
        **_sampling(source),
        **{key.format(arch=architecture): value for key, value in settings.items()},
        **vocabulary,
    }
    return Contents(metadata, tuple(slots), family.constants, family.unread)


def _of_base(base: Gguf, source: Source) -> Contents:
    slots, layers = match(base, source), source.config.num_hidden_layers
    copied = {slot.name: checksum(base, slot.name) for slot in slots if not slot.sources}  # which also finds NaN
    drafting = [name for name in copied if layer_of(name) >= layers]
    copied = {name: total for name, total in copied.items() if layer_of(name) < layers}
    if copied:
        warn(f"These match no parameter, so they are copied from the base and taken as exact: {listed([*copied])}.")
    if drafting:
        say(f"These are never run, so they have the base's values at a safe type: {listed(drafting)}.")
    if fixed := [s.name for s in slots if s.sources and s.fixed and not left_alone(s.name, s.shape)]:
        say(f"These are transposed, which no plan can weigh, so they have a safe type: {listed(fixed)}.")
    packed = mapping.pack_mapping(source, slots, copied)
    contents = Contents(base.metadata, tuple(slots), {}, frozenset(), base, copied, packed)
    if not _has_the_rope(contents, source):
        warn(f"The base differs from {source.name} in its rope, and the file will have the base's. {MAKE}")
    with suppress(InputError):  # with a base, `convert` needs no tokenizer
        return replace(contents, corrections=corrections(base.metadata, source))
    return contents


def _has_the_rope(base: Contents, source: Source) -> bool:
    """A converter may change the rope on purpose, so a difference is not refused."""
    rope = getattr(source.config, "rope_parameters", None) or {}
    kind, wanted = rope.get("rope_type"), [(Keys.Rope.FREQ_BASE, 1e4, rope.get("rope_theta"))]
    if kind == "llama3":
        return _agrees(base, wanted) and any(slot.name == "rope_freqs.weight" for slot in base.slots)
    if kind in ("linear", "yarn") and base.setting(Keys.Rope.SCALING_TYPE, "linear") != kind:
        return False
    if kind in ("default", "linear", "yarn"):
        wanted.append((Keys.Rope.SCALING_FACTOR, 1, 1 if kind == "default" else rope.get("factor")))
    return _agrees(base, wanted)


def _agrees(base: Contents, wanted: list[tuple[str, float, Any]]) -> bool:
    """Each is a key, llama.cpp's default, and the model's value if it has one."""
    found = ((base.setting(key, default), value) for key, default, value in wanted if value)
    return all(isinstance(x, int | float) and math.isclose(x, value, rel_tol=1e-6) for x, value in found)


def written_metadata(contents: Contents, mapped: bool = True) -> dict[str, Any]:
    """For `pack_header`, but for the file's type. Without `mapped`, it is what llama-quantize would write."""
    if contents.base is None:
        return contents.metadata
    fields: dict[str, Any] = {
        k: value for k, value in contents.base.packed.items() if not k.startswith(OF_ANOTHER_FILE)
    }
    if contents.metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT) != GGUF_DEFAULT_ALIGNMENT:
        fields[Keys.General.ALIGNMENT] = GGUF_DEFAULT_ALIGNMENT
    fields[Keys.General.QUANTIZATION_VERSION] = gguf.GGML_QUANT_VERSION
    if not mapped:
        return fields
    return fields | contents.corrections | {mapping.KEY: np.frombuffer(contents.mapping, np.uint8)}


def _names(source: Source, family: Family) -> dict[str, str]:
    """Each parameter's name in GGUF."""
    known, names = gguf.get_tensor_name_map(family.architecture, source.config.num_hidden_layers), {}
    for parameter in source.shapes:
        inside = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", parameter)
        if inside and inside[2] in family.names:
            names[parameter] = f"blk.{inside[1]}.{family.names[inside[2]]}"
        else:
            stem = parameter.removesuffix(".weight").removesuffix(".bias")
            names[parameter] = known[stem] + (parameter.removeprefix(stem) or ".weight")
    return names


def _slots(source: Source, family: Family, parameter: str, name: str) -> list[Slot]:
    kind = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    shape, transposed = source.shapes.get(parameter) or source.mtp[parameter], parameter in source.transposed
    if transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    if kind in ("ffn_gate_inp_shexp", "ssm_conv1d"):
        shape = (*shape[:-2], shape[-1])  # without the axis of length 1
    slot = Slot(
        name,
        (parameter, HEAD) if name == EMBEDDING and HEAD not in source.shapes else (parameter,),
        shape,
        transposed,
        family.rows.get(kind),
        family.columns.get(kind),
        "F32" if len(shape) == 1 or kind in IN_FLOAT else family.fixed.get(kind),
        family.changes.get(kind),
    )
    return halves(slot) if kind == FUSED and not family.fused_experts else [slot]


def _description(source: Source) -> Metadata:
    description: Metadata = {
        Keys.General.TYPE: gguf.GGUFType.MODEL,
        Keys.General.NAME: Path(source.name).name.encode(errors="replace").decode(),
        Keys.General.SIZE_LABEL: gguf.size_label(source.parameters, source.parameters, 0, 0),
        Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
    }
    if isinstance(source, Equivalent):
        description[REWRITES] = source.changes
    if source.revision:
        description[Keys.General.SOURCE_REPO_URL] = f"https://huggingface.co/{source.name}"
    for name, key in CARD_FIELDS.items():
        if values := _strings(source.card.get(name)):
            description[key] = ",".join(values)
    if languages := _strings(source.card.get("language")):
        description[Keys.General.LANGUAGES] = languages
    return description


def _sampling(source: Source) -> dict[str, Any]:
    """What generation_config.json recommends."""
    settings, found = source.generation_settings, {}
    for name, (key, kind) in SAMPLING.items():
        if isinstance(value := settings.get(name), int | float) and 0 <= value < 2**31:
            found[key] = kind(value)
    return found


def _strings(value: Any) -> list[str]:
    """A model card's field may be one string or a list."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
