import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lookatmyquant import InputError
from lookatmyquant.files import _machine, beside, check_writable, publish, replacing, temporary_folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".")}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")])
@pytest.mark.parametrize("moment", range(10))
def test_parts_are_never_mixed_and_a_stop_between_renames_loses_none(moment, error, tmp_path, monkeypatch):
    real, seen, old = Path.replace, [], dict.fromkeys(["first", "second", "stale"], "old")

    def look():
        seen.append(found := contents(tmp_path))  # what a kill would leave
        new = [name for name in found if found[name] == "new"]
        assert len({found[name] for name in found if name != "stale"}) < 2
        assert "first" not in found or len(new) == 3 or found == old
        if len(seen) == moment + 1:
            raise error

    for name in old:
        (tmp_path / name).write_text("old")
    moves = {tmp_path / f".{name}": tmp_path / name for name in ("third", "second", "first")}
    for partial in moves:
        partial.write_text("new")
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(Path, "replace", lambda *paths: (look(), real(*paths), look()))
        publish(moves, [tmp_path / name for name in old])
    assert contents(tmp_path) == old
    publish(moves, [tmp_path / name for name in old])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {path.name: "new" for path in moves.values()}


def test_what_a_kill_leaves_is_cleared_by_any_later_run_and_nothing_else_is(tmp_path):
    program = """
import os, pathlib
from lookatmyquant.files import beside, temporary_folder
with beside(pathlib.Path("a.b.gguf")) as file, temporary_folder(pathlib.Path()) as folder:
    file.touch(), (folder / "a").touch(), os._exit(9)
"""
    with temporary_folder(tmp_path) as live:
        assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 9
        assert len(list(tmp_path.iterdir())) == 3
        names = ".notes.partial", ".a.00000000-999999999-00000000.partial", ".b.00000000-1-00000000.partial.gguf"
        mine, elsewhere, abandoned = paths = [tmp_path / name for name in names]
        for path in paths:
            path.touch()
        for path in (live, mine, abandoned):
            os.utime(path, (0, 0))
        (tmp_path / f".c.{_machine()}-{os.getpid()}-00000000.partial").touch()  # an earlier process of this number
        check_writable(tmp_path / "other.json")
        assert set(tmp_path.iterdir()) == {live, mine, elsewhere}


def test_a_full_disk_names_the_output_and_not_a_temporary_file(tmp_path):
    with pytest.raises(InputError, match=r"a\.lamq: full\. Free"), beside(tmp_path / "a.lamq") as path, replacing(path):
        raise OSError(errno.ENOSPC, "full")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_an_input_is_known_by_any_name(link, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (given := tmp_path / "a.txt").touch()
    link(other := Path("b.txt"), given)
    for output, read in [(other, given), (given, other), (Path("..", tmp_path.name, "a.txt"), given)]:
        with pytest.raises(InputError, match="also an input"):
            check_writable(output, [read])
