import pytest
from support.tiny import TEXT


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT * 3, encoding="utf-8")
    return path
