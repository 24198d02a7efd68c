"""Published methods, as programs. Each follows its authors' conventions; docs/grammar.md lists the words."""

from ..codes.ggml import GGML
from ..planning.menus import BAND, NATIVE_CODES, TRELLISES
from .control import Damping, each, fit_to, on, order, search, sweep, vary
from .curvature import GGML_RUNS
from .exact import Size, factor, fold, rescale, rotate, scale, split
from .lossy import Fraction, centre, clip, epsilon, refit, restrict, truncate
from .types import (
    BLOCK_TYPES,
    Bits,
    Descents,
    Share,
    Tries,
    computed_trellis,
    e8,
    floats,
    gaussian,
    ggml,
    hadamard,
    integers,
    sparse,
    trellis,
)
from .word import Word, define, term

method = term("method")


@method
def rtn(bits: Bits = 4, group: Size | None = 128) -> Word:
    """Round to nearest."""
    return split(group) >> scale("range") >> restrict(integers(bits))


@method
def gptq(bits: Bits = 4, group: Size | None = 128, act_order: bool = False, damping: Damping = 0.01) -> Word:
    """Frantar and others, 2023."""
    rounding = sweep(split(group) >> scale("range") >> restrict(integers(bits)), damping=damping, drop_unused=True)
    return fit_to("changed") >> (order() >> rounding if act_order else rounding)


@method
def awq(bits: Bits = 4, group: Size | None = 128) -> Word:
    """Lin and others, 2024."""
    rounding = scale("span") >> restrict(integers(bits))
    scaling = each("joint", search(vary(rescale(), "power", 0, 0.95, 20), then=rounding) >> fold("scale"))
    clipping = search(vary(clip(), "limit", 1, 0.55, 10), then=rounding, per="group")
    clipping = on("*", clipping, but=("q_*", "k_*", "query*", "key*"))
    return fit_to("original") >> split(group) >> scaling >> clipping >> rounding


@method
def svd(rank: Size) -> Word:
    """The nearest matrix of at most this rank."""
    return fit_to("weights") >> factor() >> truncate("rank", rank)


@method
def svd_llm(rank: Size) -> Word:
    """Wang and others, 2025. Whitening by H, truncating and unwhitening keeps just the outputs' principal axes."""
    return fit_to("original") >> factor() >> truncate("rank", rank)


@method
def slicegpt(keep: Fraction = 0.75) -> Word:
    """Ashkboos and others, 2024."""
    plain_norms = on("embed_tokens", centre()) >> fold("gain") >> epsilon(1e-5)
    slicing = on("*", truncate("stream", keep=keep, multiple=8), but="lm_head")
    return fit_to("changed") >> each("point", plain_norms >> rotate("stream", "principal") >> slicing)


@method
def magnitude(sparsity: Share | None = None, pattern: str | None = None) -> Word:
    """Remove the smallest weights."""
    return fit_to("weights") >> restrict(sparse(sparsity, pattern))


@method
def wanda(sparsity: Share | None = None, pattern: str | None = None) -> Word:
    """Sun and others, 2024."""
    return fit_to("changed") >> restrict(sparse(sparsity, pattern, per="row"))


@method
def sparsegpt(sparsity: Share | None = None, pattern: str | None = None, damping: Damping = 0.01) -> Word:
    """Frantar and Alistarh, 2023."""
    return fit_to("changed") >> sweep(restrict(sparse(sparsity, pattern)), damping=damping, drop_unused=True)


@method
def nvfp4() -> Word:
    """NVIDIA's format. Scales in e4m3 are multiples of one float32 for the matrix."""
    return split(16) >> scale("largest", stored="e4m3") >> restrict(floats("e2m1"))


@method
def quip(bits: int = 2, seed: int = 0) -> Word:
    """QuIP#, without its fine-tuning: Tseng and others, 2024."""
    incoherent = rotate("in", hadamard(seed)) >> rotate("out", hadamard(seed)) >> scale("rms", per="matrix")
    return fit_to("changed") >> incoherent >> sweep(restrict(e8(bits)))


@method
def qtip(bits: int = 2, state_bits: int = 12, seed: int = 0) -> Word:
    """QTIP, without its fine-tuning: Tseng, Sun, Hou and De Sa, 2024."""
    incoherent = rotate("in", hadamard(seed)) >> rotate("out", hadamard(seed)) >> scale("rms", per="matrix")
    return fit_to("changed") >> incoherent >> sweep(restrict(trellis(bits, state_bits)))


@method
def lloyd_max(bits: int = 4, seed: int = 0) -> Word:
    """The same, with the best levels for one Gaussian weight at a time."""
    incoherent = rotate("in", hadamard(seed)) >> rotate("out", hadamard(seed)) >> scale("rms", per="matrix")
    return fit_to("changed") >> incoherent >> sweep(restrict(gaussian(bits)))


def _define_native_option(name: str, bits: int) -> None:
    def option(calibrated: bool = True) -> Word:
        """What the compiler runs for each piece of a native file. Rows stay apart, so each has its own scale."""
        incoherent = rotate("in", hadamard()) >> scale("rms", stored="f16")
        rounding = restrict(computed_trellis(bits, BAND) if name in TRELLISES else gaussian(bits))
        if not calibrated:
            return fit_to("weights") >> incoherent >> rounding
        return fit_to("changed") >> refit() >> incoherent >> sweep(rounding, span=256, damping=None)

    define("method", name, option)


for _name, _bits in NATIVE_CODES.items():
    _define_native_option(_name, _bits)


def _gguf_option(name: str, tries: int, calibrated: bool, descents: int) -> Word:
    """What the compiler runs for each tensor of a GGUF file."""
    if name not in BLOCK_TYPES:
        return restrict(floats(name.lower()))  # type: ignore[arg-type]
    rounding = restrict(ggml(name, tries, descents))
    if not calibrated:
        return fit_to("weights") >> rounding
    return fit_to("changed") >> refit() >> order(keep=GGML_RUNS) >> sweep(rounding, span=256, damping=None)


def _define_gguf_option(name: str) -> None:
    def option(tries: Tries = 64, calibrated: bool = True, descents: Descents = 0) -> Word:
        return _gguf_option(name, tries, calibrated, descents)

    define("method", name, option)


for _name in GGML:
    _define_gguf_option(_name)


@method  # after MXFP4: text ignores letter case, and takes the later of the two
def mxfp4(tries: Tries | None = None, calibrated: bool = True, descents: Descents = 0) -> Word:
    """The OCP's microscaling format by the OCP's own rule; or, given `tries`, as a GGUF type."""
    if tries:
        return _gguf_option("MXFP4", tries, calibrated, descents)
    return split(32) >> scale("exponent", stored="e8m0") >> restrict(floats("e2m1"))
