"""`run`, and `eval` of its file, hold about one layer at a time; and `run` checks first that there is room."""

import weakref

import pytest
import torch
from support.tiny import TEXT, save_model
from torch.overrides import TorchFunctionMode

import lookatmyquant
from lookatmyquant import InputError
from lookatmyquant.building.program import Job
from lookatmyquant.estimating.programs import running_needs
from lookatmyquant.grammar.text import parse
from lookatmyquant.machine import resources
from lookatmyquant.model.source import open_source
from lookatmyquant.model.stored import Stored

WIDTH, LAYERS, VOCABULARY = 128, 8, 8192
LAYER = 4 * (3 * WIDTH**2 + 3 * WIDTH * 256)  # bytes in float32; the table is seven of these
TOKENS = torch.randint(512, (1, 16), generator=torch.Generator().manual_seed(0))


class Live(TorchFunctionMode):
    """The most bytes that were ever in live tensors together, in layers."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_function__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for tensor in (result, *arguments):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.add(tensor.untyped_storage())
        return result

    def add(self, storage):
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes() / LAYER
            self.now += self.sizes[id(storage)]
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self.remove, id(storage))

    def remove(self, key):
        self.now -= self.sizes.pop(key)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    return save_model(tmp_path_factory.mktemp("deep"), max_position_embeddings=16, **sizes)


@pytest.mark.parametrize(("program", "layers"), [("rtn", 2), ("gptq", 5.3), ("slicegpt >> rtn", 5)])
def test_about_one_layer_is_held_with_its_working_copies(model, program, layers, tmp_path, monkeypatch):
    """GPTQ also holds H and its factor, and slicing holds a point's matrices before and after each step."""
    monkeypatch.setattr("lookatmyquant.model.stored.BLOCK", 256 * WIDTH)  # a small part of a table, as for real ones
    monkeypatch.setattr("lookatmyquant.score.kl.HEAD_ROWS", 256)
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    lookatmyquant.quantize_matrix(torch.eye(WIDTH), None, "rtn")  # its table of levels is made once, for any model
    with Live() as running:
        ran = lookatmyquant.run(model, tmp_path / "a.lamq", program=program, calibration=TOKENS)
    with Live() as scoring:
        lookatmyquant.eval(model, ran.path, text=tmp_path / "a.txt", windows=1, device="cpu")
    assert 1 < running.peak < layers
    assert 1 < scoring.peak < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_memory": "200 MB"}, "needs about .* GB of memory, and --max-memory allows 0.2 GB"),
        ({"max_memory": "lots"}, "not a size"),
        ({}, "needs about .* on the disk of"),
    ],
)
def test_too_little_room_is_refused_before_any_weight_is_read(model, options, message, tmp_path, monkeypatch):
    usage = resources.shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(Stored, "read", None)
    with pytest.raises(InputError, match=message):
        lookatmyquant.run(model, tmp_path / "a.lamq", program="gptq", **options)


def needs(model, program, show=False):
    return running_needs(Job(open_source(model), parse(program)), *TOKENS.shape, show)


def test_a_table_that_must_be_held_whole_is_counted(model):
    by_rows = needs(model, "slicegpt").memory
    for whole in needs(model, "each('point', clip)"), needs(model, "slicegpt", show=True):
        assert whole.memory > by_rows + 4 * VOCABULARY * WIDTH


@pytest.mark.parametrize("program", ["rtn(3, 64)", "on('down_proj', IQ4_NL(4, False))", "quip(2)"])
def test_the_files_size_is_foreseen(model, program, tmp_path):
    ran = lookatmyquant.run(model, tmp_path / "a.lamq", program=program, calibration=TOKENS)
    assert needs(model, program).output == pytest.approx(ran.bytes, rel=0.1)
