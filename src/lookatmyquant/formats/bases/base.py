"""A 16-bit GGUF file from llama.cpp's converter, which tells us how to write a family that has no file here."""

import hashlib
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gguf import Keys

from ...errors import InputError
from ..header import pack_header
from ..split import Gguf, open_gguf

MAKE = "Make the base from this model with llama.cpp's `convert_hf_to_gguf.py --outtype bf16`."


def open_base(path: Path) -> Gguf:
    """Refuses all that can be known without the model."""
    base = open_gguf(path)
    kinds = {e.type.name for e in base.entries.values() if e.type.name != "MXFP4" or len(e.shape) < 3}
    if packed := kinds - {"F32", "F16", "BF16"}:  # the converter keeps MXFP4 experts as they are published
        raise InputError(f"The base {path} is quantized: it holds {min(packed)} tensors. {MAKE}")
    sizes = [math.prod(entry.shape) for entry in base.entries.values()]
    if not setting(base, Keys.LLM.BLOCK_COUNT) or not min(sizes, default=0):
        raise InputError(f"The base {path} is damaged or is not a whole language model. {MAKE}")
    return base


def setting(base: Gguf, key: str) -> int:
    """A count, or 0 if the file gives none."""
    architecture = base.metadata.get(Keys.General.ARCHITECTURE)
    value = base.metadata.get(key.format(arch=architecture)) if isinstance(architecture, str) else None
    return value if isinstance(value, int) and value > 0 else 0


def base_fingerprint(path: Path) -> str:
    """A hash of the metadata and tensors, however they are split."""
    base = open_base(path)

    def tensor_hash(name: str) -> bytes:
        digest = hashlib.sha256(f"{name} {base.entries[name].type.name} {base.entries[name].shape}".encode())
        for chunk in base.chunks(name):
            digest.update(chunk)
        return digest.digest()

    with ThreadPoolExecutor(4) as pool:
        return hashlib.sha256(pack_header(base.packed, []) + b"".join(pool.map(tensor_hash, base.entries))).hexdigest()


def not_of(base: Gguf, model: str, reason: str) -> InputError:
    return InputError(f"{base.path} is not a base for {model}: {reason}. {MAKE}")
