"""Llama files of random weights, for timing one type. Needs no torch."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, Keys

from .header import Entry, aligned, pack_header

WIDTH, LAYERS = 2048, 4
HEAD = 64  # the width of the one attention head, and the vocabulary
POOL = 2**14  # blocks that are drawn; those that are kept repeat


def timed_weights(inner: int) -> int:
    """Those of the feed-forward matrices."""
    return 3 * LAYERS * WIDTH * inner


def write_synthetic(path: Path, kind: str, inner: int) -> None:
    """The feed-forward matrices have this type and inner width. The rest is small, and the same in every file."""
    timed, plain, wide = GGMLQuantizationType[kind], GGMLQuantizationType.Q8_0, GGMLQuantizationType.F32
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (wide, (WIDTH,))),
        **dict.fromkeys(["attn_q", "attn_k", "attn_v"], (plain, (HEAD, WIDTH))),
        "attn_output": (plain, (WIDTH, HEAD)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (timed, (inner, WIDTH))),
        "ffn_down": (timed, (WIDTH, inner)),
    }
    tensors = {"token_embd": (plain, (HEAD, WIDTH)), "output_norm": (wide, (WIDTH,))}
    tensors |= {f"blk.{i}.{name}": tensor for i in range(LAYERS) for name, tensor in layer.items()}
    entries, offset = [], 0
    for name, (stored, shape) in tensors.items():
        entries.append(Entry(f"{name}.weight", stored, shape, offset))
        offset += aligned(entries[-1].bytes)
    settings = {
        Keys.General.ARCHITECTURE: "llama",
        Keys.Tokenizer.MODEL: "none",
        **dict.fromkeys([Keys.LLM.VOCAB_SIZE, Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH], HEAD),
        Keys.LLM.BLOCK_COUNT: LAYERS,
        Keys.LLM.CONTEXT_LENGTH: 4096,
        Keys.LLM.EMBEDDING_LENGTH: WIDTH,
        Keys.LLM.FEED_FORWARD_LENGTH: inner,
        Keys.Attention.HEAD_COUNT: 1,
        Keys.Attention.LAYERNORM_RMS_EPS: 1e-5,
    }
    pools = {stored: _blocks(stored) for stored in {timed, plain, wide}}
    with path.open("wb") as file:
        file.write(pack_header({key.format(arch="llama"): value for key, value in settings.items()}, entries))
        for entry in entries:
            file.write(np.resize(pools[entry.type], aligned(entry.bytes)).data)


def _blocks(kind: GGMLQuantizationType) -> np.ndarray:
    """Random bytes, in the blocks that decode to weights of a usual size: NaN and denormals would change the time."""
    drawn = np.random.default_rng(0).integers(256, size=(POOL, GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(drawn, kind)).max(1)
    return drawn[(largest > 0.005) & (largest < 0.2)].ravel()
