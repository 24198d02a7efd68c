"""The memory that llama-server says it allocates."""

import re
import subprocess
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer

from lookatmyquant.formats.header import aligned, pack_header
from lookatmyquant.formats.write import planned


def hollow_file(path: Path, source, types: dict[str, str]) -> Path:
    """A real header, and zeros that take no room on disk: memory does not depend on the values."""
    metadata, entries = planned(source, types)
    with path.open("wb") as file:
        file.truncate(file.write(pack_header(metadata, entries)) + sum(aligned(entry.bytes) for entry in entries))
    return path


def reported(command) -> dict[str, int]:
    """Of a llama-server command, as a plan names the places. The server listens on a socket file, and is stopped."""
    with TemporaryDirectory() as folder:
        words = [*map(str, command), "--host", f"{folder}/s.sock", "--no-warmup", "-lv", "4", "-t", "1"]
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace") as server:
            log, deadline = "", Timer(300, server.kill)
            deadline.start()
            try:
                while "reserve took" not in log and (line := server.stderr.readline()):
                    log += line
            finally:
                deadline.cancel()
                server.kill()
    assert "reserve took" in log, log[-3000:]
    sizes = Counter()
    for device, size in re.findall(r"(\S+) +(?:model|KV|RS|output|compute) buffer size = +([\d.]+) MiB", log):
        gpu = re.search(r"\d+$", device)
        sizes[(f"GPU {gpu[0]}" if "-ts" in words else "GPU") if gpu else "host"] += round(float(size) * 2**20)
    return dict(sizes)
