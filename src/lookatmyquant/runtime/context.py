"""A model and the cache of what it has read."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel, StaticCache

from ..progress import warn
from .cache import packs_cache

CHUNK = 256  # tokens read in one pass, which bounds the memory that a long prompt takes


class Context:
    """Gives the logits after any tokens, and reads only those that it has not read yet.

    On a GPU, launching a step's kernels takes longer than running them, so one step is recorded and then replayed.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._read, self._room = model, list[int](), 0
        self._cache: Cache = DynamicCache(config=model.config)
        # Other kinds of layer, and packed ones, count positions in Python, where a recording does not see it.
        plain = all(type(x) is DynamicLayer for x in self._cache.layers) and not packs_cache(model.config)
        self._records = model.device.type == "cuda" and plain
        self._recording: Callable[[Tensor], Tensor] | None = None

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int], room: int) -> Tensor:
        """[vocabulary]. `room` is the most tokens that these may grow to."""
        known = len(self._read)
        if not 0 < known < len(tokens) or list(tokens[:known]) != self._read or (self._records and room > self._room):
            self._recording, self._room, known = None, room, 0
            config = self._model.config
            self._cache = StaticCache(config, max_cache_len=room) if self._records else DynamicCache(config=config)
        self._read = []  # if this is interrupted, the cache is of no use
        for chunk in torch.tensor([tokens[known:]], device=self._model.device).split(CHUNK, 1):
            found = self._step(chunk) if self._records and known and chunk.numel() == 1 else self._pass(chunk)
        self._read = list(tokens)
        return found

    def _pass(self, tokens: Tensor) -> Tensor:
        return self._model(tokens, cache=self._cache, use_cache=True, logits_to_keep=1).logits[0, -1]

    def _step(self, token: Tensor) -> Tensor:
        if self._recording:
            return self._recording(token)
        found = self._pass(token)  # which also compiles the kernels
        try:
            self._recording = Recording(self._pass, token)
        except RuntimeError:
            warn("This model's steps cannot be recorded as a CUDA graph, so they run more slowly.")
            self._recording = self._pass
        return found


class Recording:
    """A CUDA graph of `function`. Making it runs nothing."""

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        self._input, self._graph = example.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph), warnings.catch_warnings(action="ignore"):
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")  # a wait for the GPU then raises before it can spoil the capture
            try:
                self._output = function(self._input)
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def __call__(self, value: Tensor) -> Tensor:
        self._input.copy_(value)
        self._graph.replay()
        return self._output.clone()
