"""The map over a Ray cluster. Tasks carry their weights and keep nothing, so one that is lost is simply run again."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from ..errors import InputError, SetbackError
from ..progress import say
from .cache import code_digest
from .workers import Map, in_order

LOCAL_WORKERS = 2
RETRIES = 10


@contextmanager
def ray_map(address: str, device: torch.device) -> Iterator[Map]:
    """`address` is a cluster's, or "local" to start one. A program that has connected already keeps its connection."""
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs Ray. Install this package with its `ray` extra, or drop --ray.") from error
    threads, ours = torch.get_num_threads(), not ray.is_initialized()
    if ours:
        _connect(ray, address, threads)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        if device.type == "cuda" and not gpus:
            raise InputError(f"The Ray cluster at {address} has no GPU. Give --device cpu.")
        counts = [int(node.get("CPU", 0)) for node in nodes]
        cpus = max(1, min(threads, max(counts), sum(counts) // 2))
        workers = max(1, gpus if device.type == "cuda" else sum(counts) // cpus)
        say(f"Spreading the work over {workers} Ray workers.")
        task = ray.remote(num_cpus=cpus, num_gpus=int(device.type == "cuda"), max_retries=RETRIES, max_calls=0)(_run)

        def spread(function: Callable[[Any], Any], items: Iterable[Any], /) -> Iterator[Any]:
            shared = [ray.put(function)]  # in a list, so that Ray does not unpack it for every task
            started = (task.remote(code_digest(), threads, shared, item) for item in items)
            try:
                yield from in_order(started, ray.get, workers + 1)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except ray.exceptions.RayError as error:
                raise SetbackError(
                    f"The Ray cluster failed ({type(error).__name__}). Check that its machines are up and have enough "
                    "memory, then run the same command to carry on."
                ) from error

        yield spread
    finally:
        if ours:
            ray.shutdown()


def _connect(ray: Any, address: str, threads: int) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = {"num_cpus": LOCAL_WORKERS * threads, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **(own if address == "local" else {}))
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(
            f"Cannot reach Ray at {address!r} ({' '.join(str(error).split())[:200]}). "
            "Give the HOST:PORT that `ray start --head` printed, or `local`."
        ) from error


@torch.no_grad()
def _run(digest: str, threads: int, shared: list[Any], item: Any) -> Any:
    if digest != code_digest():
        raise SetbackError("A Ray worker has another version of lookatmyquant. Install the same one on every machine.")
    torch.set_num_threads(threads)  # the order of a sum depends on it
    return _fetched(shared[0])(item)


@lru_cache(maxsize=2)
def _fetched(reference: Any) -> Any:
    import ray

    return ray.get(reference)
