"""An importance matrix for `llama-quantize`: Σx² for each column of each layer matrix, as `llama-imatrix` sums it."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import gguf
import torch
from gguf import Keys
from torch import Tensor

from ..codes.bounds import is_finite
from ..errors import InputError
from ..formats.pieces import Group
from ..grammar.curvature import OVERFLOW
from ..machine.journal import resumable
from ..model.flow import Flow
from ..model.sites import Routing
from ..model.stack import ENTRY, Batch, Held, Stack, batched
from ..progress import track
from .fitting import watched
from .subject import Subject

Sums = dict[str, Tensor]  # by the file's names, each [experts or 1, columns or 1]


def write_imatrix(subject: Subject, windows: Tensor, datasets: Sequence[str], path: Path) -> None:
    """Write straight to `path`."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type(gguf.GGUFType.IMATRIX)
    writer.add_array(Keys.IMatrix.DATASETS, list(datasets))
    writer.add_uint32(Keys.IMatrix.CHUNK_COUNT, len(windows))
    writer.add_uint32(Keys.IMatrix.CHUNK_SIZE, windows.shape[1])
    for name, total in (summed_inputs(subject, windows) | _never_run(subject)).items():
        writer.add_tensor(name, total.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def summed_inputs(subject: Subject, windows: Tensor) -> Sums:
    source, stack, machine = subject.source, subject.stack, subject.machine
    with resumable(source.name, "imatrix", subject.key, windows.tolist()) as journal:
        flow = Flow("state", stack, journal, batched(windows))
        for step in track(flow.left(), "Summing inputs"):
            if step == ENTRY:
                flow.pass_through(step, source, machine.map)
            else:
                held = stack.placed(stack.read(source, step))
                totals: Sums = {}
                task = partial(_summed, stack, step, held, subject.pieces.groups[step])
                for i, (batch, sums) in enumerate(machine.map(task, flow.entering(step))):
                    flow.put(step, i, batch)
                    totals = {name: part.double() + totals.get(name, 0) for name, part in sums.items()}
                if not all(is_finite(total.float()) for total in totals.values()):
                    raise InputError(OVERFLOW)
                journal.put("sums", step, totals)
            flow.finish(step)
        return {name: total for totals in journal.series("sums") for name, total in totals.items()}


def _never_run(subject: Subject) -> Sums:
    """llama-quantize wants an entry for each matrix, and weighs all columns alike where the count is 0."""
    return {
        f"{tensor.name}.{field}": torch.zeros(math.prod(tensor.shape[:-2]), width)
        for tensor in subject.pieces.layout.tensors
        if len(tensor.shape) > 1 and subject.source.mtp.keys() & tensor.sources
        for field, width in (("in_sum2", tensor.shape[-1]), ("counts", 1))
    }


def _summed(stack: Stack, step: int, held: Held, groups: Sequence[Group], batch: Batch) -> tuple[Batch, Sums]:
    def reduce(position: int, x: Tensor, routing: Routing | None) -> Sums:
        counts = routing.counts if routing else [len(x)]
        total = torch.stack([part.sum(0) for part in x.float().square().split(counts)]).cpu()
        fields = {"in_sum2": total, "counts": torch.tensor(counts)[:, None]}
        return {f"{piece.name}.{field}": value for piece in groups[position].pieces for field, value in fields.items()}

    output, parts = watched(stack, step, held, groups, batch, reduce)
    return output, {name: value for sums in parts.values() for name, value in sums.items()}
