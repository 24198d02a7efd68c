"""Finding, from values alone, which rows and columns of one matrix make another.

Both are [experts, rows, columns], and `theirs` may have fewer rows. Each function here proposes orders, which
`compared` then judges on every value. `free` are the rows of `ours` that no other tensor has taken.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto

import torch
from torch import Tensor

from ...model.stored import row_blocks

Order = tuple[Tensor, Tensor | None]  # rows, and columns unless they are in place

RELATIVE, ABSOLUTE = 2**-7, 2**-24  # one step of BF16, and the least step of F16
NEAR = 0.25  # of a row's length; fine-tuning moves rows by a few hundredths
SAMPLE = 64  # rows
SKETCH = 32  # numbers that stand for a row


class Likeness(Enum):
    EQUAL = auto()  # but for rounding
    CLOSE = auto()  # as a fine-tuned or partly damaged copy is
    UNRELATED = auto()


def spaced(count: int, most: int = SAMPLE) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()


def equal(ours: Tensor, theirs: Tensor) -> bool:
    if torch.equal(ours.to(theirs.dtype), theirs):  # much the faster test
        return True
    return torch.allclose(theirs.float(), ours.float(), RELATIVE, ABSOLUTE)


def compared(ours: Tensor, theirs: Tensor, order: Order) -> Likeness:
    def pair(part: slice | Tensor) -> tuple[Tensor, Tensor]:
        chosen = ours.index_select(1, order[0][part])
        return chosen if order[1] is None else chosen[..., order[1]], theirs[:, part]

    experts, count, width = theirs.shape
    if equal(*(sample := pair(spaced(count)))):
        whole = all(equal(*pair(part)) for part in row_blocks((count, experts, width)))
        return Likeness.EQUAL if whole else Likeness.CLOSE
    a, b = (side.double().reshape(-1, width if width > 1 else side.numel()) for side in sample)
    scale = (a * b).sum() / a.square().sum()
    rescaled = scale != 0 and (scale - 1).abs() > RELATIVE and equal(scale * a, b)  # converters do that, training not
    return Likeness.CLOSE if _many_near((a - b).norm(dim=1), b) and not rescaled else Likeness.UNRELATED


def plain(ours: Tensor, theirs: Tensor, free: Tensor, known: Sequence[Tensor]) -> Iterator[Order]:
    """The whole, one end, or every other row."""
    count = theirs.shape[1]
    yield free[:count], None
    if len(free) > count:
        yield free[-count:], None
    if len(free) == 2 * count:
        yield from ((free[0::2], None), (free[1::2], None))


def by_rows(ours: Tensor, theirs: Tensor, free: Tensor, known: Sequence[Tensor]) -> Iterator[Order]:
    if theirs.shape[2] > 1:
        rows = _nearest(_projected(ours.to(theirs.dtype))[free], _projected(theirs))  # rounded alike, they are equal
        if rows is not None:
            yield free[rows], None


def by_neighbours(ours: Tensor, theirs: Tensor, free: Tensor, known: Sequence[Tensor]) -> Iterator[Order]:
    """A vector's values say too little about their places, but a bias follows its matrix, whose order is `known`."""
    if theirs.shape[2] == 1:
        yield from ((rows, None) for rows in known if len(rows) == theirs.shape[1] and torch.isin(rows, free).all())
        if len(free) == theirs.shape[1]:
            ranks = theirs.flatten().argsort(stable=True).argsort()
            yield free[ours.flatten()[free].argsort(stable=True)][ranks], None


def by_columns(ours: Tensor, theirs: Tensor, free: Tensor, known: Sequence[Tensor]) -> Iterator[Order]:
    """With the rows in place, and then with rows told apart by their extremes, which no order of columns changes."""

    def columns(rows: Tensor | None) -> Iterator[Order]:
        if rows is not None and (found := _nearest(_projected(ours[:, rows].mT), _projected(theirs.mT))) is not None:
            yield rows, found

    if theirs.shape[2] > 1:
        yield from columns(free[: theirs.shape[1]])
        rows = _nearest(_extremes(ours)[free], _extremes(theirs))
        yield from columns(None if rows is None else free[rows])


def _projected(matrix: Tensor) -> Tensor:
    """[rows, SKETCH], as far apart as the rows are."""
    rows = matrix.transpose(0, 1)
    directions = torch.randn(rows[0].numel(), SKETCH, generator=torch.Generator().manual_seed(0))
    return torch.cat([rows[part].float().flatten(1) @ directions for part in row_blocks(rows.shape)]).double()


def _extremes(matrix: Tensor) -> Tensor:
    count = min(SKETCH // 2, matrix.shape[2])
    ends = torch.cat([matrix.topk(count, largest=largest).values for largest in (True, False)], 2)
    return ends.transpose(0, 1).flatten(1).double()


def _nearest(ours: Tensor, theirs: Tensor) -> Tensor | None:
    """A different row of `ours` for each of `theirs`, or None if a sample has none near. Equal rows go in order."""
    lengths = ours.square().sum(1)

    def closest(rows: Tensor) -> Tensor:
        parts = row_blocks((len(rows), len(ours)))
        return torch.cat([torch.addmm(lengths, rows[part], ours.T, alpha=-2).argmin(1) for part in parts])

    sample = theirs[spaced(len(theirs))]
    if not _many_near((ours[closest(sample)] - sample).norm(dim=1) / 2, sample):  # a sketch can stretch a distance
        return None
    found = closest(theirs)
    shared = found.bincount()[found] > 1
    lengths[found[~shared]] = torch.inf
    for row in shared.nonzero():
        found[row] = closest(theirs[row])
        lengths[found[row]] = torch.inf
    return found


def _many_near(distances: Tensor, rows: Tensor) -> bool:
    """Rows of zeros are no evidence against it."""
    lengths = rows.norm(dim=1)
    return bool(4 * (distances < NEAR * lengths).sum() >= (lengths > 0).sum())
