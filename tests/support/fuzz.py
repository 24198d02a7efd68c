"""Seeded damage to bytes and to JSON. LAMQ_FUZZ multiplies the number of trials, for a longer search."""

import copy
import os
import random
import sys
from contextlib import contextmanager

import psutil

from lookatmyquant.errors import InputError

MOST_BYTES = 2**30  # of address space that trials may add; every original is under a megabyte
NUMBERS = [0, 1, -1, 2, 3, 7, 31, 32, 256, 2**16, 2**31 - 1, 2**31, 2**40, 2**48, 2**63, 0.5, 1e-300, 1e30, 1e300]
OTHERS = [None, True, False, "", "é\0", [], {}, [[]], [0], {"": 0}]


def damaged_bytes(data, generator, end=None):
    """Cut short, or with a few bytes before `end` changed, dropped or repeated."""
    at, size = generator.randrange(end or len(data)), generator.choice([1, 1, 2, 4, 8])
    number = generator.choice([n for n in NUMBERS if isinstance(n, int)]) % 2 ** (8 * size)
    flipped = bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 : at + size]
    new = generator.choice([flipped, flipped, number.to_bytes(size, "little"), b"", data[at : at + size] * 2, None])
    return data[:at] if new is None else data[:at] + new + data[at + size :]


def damaged_json(document, generator):
    """With one member changed, dropped, renamed or given the value of another such member."""
    document = copy.deepcopy(document)
    by_kind = {}  # so that the many members of one kind do not crowd out the rest
    for parent, key, kind in _members(document, ()):
        by_kind.setdefault(kind, []).append((parent, key))
    alike = generator.choice(list(by_kind.values()))
    (parent, key), (other, its) = generator.choice(alike), generator.choice(alike)
    value, roll = parent[key], generator.random()
    if roll < 0.1:
        del parent[key]
    elif roll < 0.15 and isinstance(parent, dict):
        parent[key + "x"] = parent.pop(key)
    elif roll < 0.25 or value is None:
        parent[key] = generator.choice(OTHERS + NUMBERS)
    elif roll < 0.5:
        parent[key] = copy.deepcopy(other[its])
    elif isinstance(value, bool):
        parent[key] = not value
    elif isinstance(value, int | float):
        parent[key] = generator.choice([*NUMBERS, *[value + 1, value - 1, value * 2, value // 2] * 2])
    elif isinstance(value, str):
        at = generator.randrange(len(value) + 1)
        parent[key] = value[:at] + generator.choice(["", *"0129x.#(", "999999"]) + value[at + 1 :]
    elif isinstance(value, list):
        parent[key] = generator.choice([value[::-1], value[1:], value[:-1], value[:1], value + value[-1:]])
    else:
        parent[key] = dict(generator.sample(list(value.items()), generator.randint(0, len(value))))
    return document


def _members(value, kind):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        own = (*kind, key if isinstance(key, str) and key.isidentifier() and key.islower() else "*")
        yield value, key, own
        yield from _members(value[key], own)


@contextmanager
def capped_memory():
    """Only Linux enforces it."""
    if sys.platform != "linux":
        yield
        return
    before = (process := psutil.Process()).rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + MOST_BYTES, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def survives(trial, count):
    """Each `trial(generator)` must pass or raise InputError, within the cap on memory. Some must do each."""
    seeds, refused = range(count * int(os.environ.get("LAMQ_FUZZ", 1))), 0
    with capped_memory():
        for seed in seeds:
            try:
                trial(random.Random(seed))
            except InputError:
                refused += 1
            except Exception as error:
                error.add_note(f"With seed {seed}.")
                raise
    assert 0 < refused < len(seeds)
