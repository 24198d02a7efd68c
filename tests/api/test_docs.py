import re
from pathlib import Path


def test_the_python_example_runs(tiny_model, little_text, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/commands.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, names := {"model": tiny_model})
    small, large = names["scores"].files
    assert small.bytes < large.bytes and small.kl > large.kl
