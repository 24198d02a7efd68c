"""`load`, `generate` and `chat`: running a native file."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from jinja2 import TemplateError
from transformers import PreTrainedModel

from ..errors import InputError
from ..formats.native.read import NativeWeights, contents
from ..machine.resources import CPU, open_machine
from ..progress import warn
from ..runtime.context import Context
from ..runtime.devices import has_kernels, kernels_for
from ..runtime.loading import dense_model, packed_model
from ..runtime.sampling import Sampler, continuation, pieces
from ..text.tokens import Message, chat_tokens, first_tokens, text_tokens, window_length
from .arguments import PathLike, as_count, as_path, as_resources, as_seed, is_native
from .replies import Conversation, Reply, Stop

Stream = Callable[[str], object]

MOST_TOKENS = 2**20


def load(file: PathLike, *, device: str = "cpu", dense: bool = False) -> PreTrainedModel:
    """A native file as a float32 transformers model that multiplies from the packed codes, unless it is `dense`."""
    with _device(device, dense) as chosen, contents(_native(file)) as weights:
        return (dense_model if dense else packed_model)(weights, chosen)


def generate(
    file: PathLike,
    *,
    prompt: str,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    stream: Stream | None = None,
) -> Reply:
    """Continue plain text. `stream` is given each piece as it is written."""
    _check_text(prompt, "The prompt")
    with _writer(file, max_tokens, temperature, top_p, seed, device, stream) as writer:
        tokens = first_tokens(writer.tokenizer) + text_tokens(writer.tokenizer, prompt)
        if not tokens:
            raise InputError("The prompt is empty, and this model has no token to begin with. Give some text.")
        return writer.reply(tokens, "The prompt", "Shorten it.")


def chat(
    file: PathLike,
    messages: str | Iterable[str],
    *,
    system: str | None = None,
    max_tokens: int = 1024,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    stream: Stream | None = None,
    replied: Callable[[Reply], object] = lambda _: None,
) -> Conversation:
    """Answer the user's `messages` in turn. Each is taken only once `replied` has been given the last one's reply."""
    history: list[Message] = [] if system is None else [{"role": "system", "content": _check_text(system, "--system")}]
    replies = []
    with _writer(file, max_tokens, temperature, top_p, seed, device, stream) as writer:
        if not writer.tokenizer.chat_template:
            raise InputError(f"{file} has no chat template. Use `lamq generate`, or a file of an instruct model.")
        writer.load()
        for message in [messages] if isinstance(messages, str) else messages:
            history.append({"role": "user", "content": _check_text(message, "A message")})
            try:
                tokens = chat_tokens(writer.tokenizer, history, reply=True)
            except TemplateError as error:
                way = "Use `lamq generate`" if system is None else "Leave out --system, or use `lamq generate`"
                raise InputError(f"The chat template of {file} fails: {str(error)[:200]}. {way}.") from error
            replies.append(writer.reply(tokens, "The conversation", "Start a new one."))
            history.append({"role": "assistant", "content": replies[-1].text})
            replied(replies[-1])
    return Conversation(replies=replies)


class Writer:
    """The weights are read as late as can be, so that a mistake is found first."""

    def __init__(self, weights: NativeWeights, device: torch.device, count: int, sampler: Sampler, stream: Stream):
        self._weights, self._device, self._count, self._sampler, self._stream = weights, device, count, sampler, stream
        self.tokenizer = weights.source.tokenizer
        self._context: Context | None = None

    def load(self) -> Context:
        self._context = self._context or Context(packed_model(self._weights, self._device))
        return self._context

    def reply(self, prompt: list[int], subject: str, advice: str) -> Reply:
        source, tokens, text = self._weights.source, list[int](), ""
        limit = window_length(source, len(prompt) + self._count)
        if len(prompt) >= limit:
            raise InputError(f"{subject} has {len(prompt):,} tokens, and fills the context of {limit:,}. {advice}")

        def written() -> Iterator[int]:
            for token in continuation(self.load(), prompt, limit - len(prompt), self._sampler):
                if token in source.stop_tokens:
                    return
                tokens.append(token)
                yield token

        for piece in pieces(self.tokenizer, prompt, written()):
            self._stream(piece)
            text += piece
        cut: Stop = "max_tokens" if len(tokens) == self._count else "context"
        stop: Stop = "end" if len(prompt) + len(tokens) < limit else cut
        return Reply(text=text, prompt_tokens=len(prompt), tokens=len(tokens), stop=stop)


@contextmanager
def _writer(
    file: PathLike, count: int, temperature: float, top_p: float, seed: int, device: str, stream: Stream | None
) -> Iterator[Writer]:
    count, seed = as_count(count, "--max-tokens", 1, MOST_TOKENS), as_seed(seed)
    if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
        raise InputError(f"--temperature must be a number from 0 up, such as 0.7, not {temperature!r}.")
    if not isinstance(top_p, int | float) or not 0 < top_p <= 1:
        raise InputError(f"--top-p must be above 0 and at most 1, such as 0.9, not {top_p!r}.")
    with _device(device) as chosen, contents(_native(file)) as weights:
        generator = torch.Generator(chosen).manual_seed(seed)
        sampler = Sampler(weights.source.token_rows, temperature, top_p, generator)
        yield Writer(weights, chosen, count, sampler, stream or (lambda _: None))


@contextmanager
def _device(name: str, dense: bool = False) -> Iterator[torch.device]:
    resources = as_resources(name, None)
    with open_machine(*resources) as machine:
        if dense or has_kernels(machine.device):
            yield machine.device
        elif resources.device == "auto":
            warn(f"Running on the CPU: kernels for a GPU need CUDA and Triton, and this one is {machine.device.type}.")
            yield CPU
        else:
            kernels_for(machine.device)


def _native(file: PathLike) -> Path:
    if not is_native(path := as_path(file)):
        raise InputError(f"{path} is not a .lamq file. A GGUF file runs in llama.cpp, and `lamq eval` scores it.")
    return path


def _check_text(text: str, subject: str) -> str:
    if not isinstance(text, str) or any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError(f"{subject} is not valid text. Give a string, and in a terminal, UTF-8.")
    return text
