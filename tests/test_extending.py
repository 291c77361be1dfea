"""The examples in docs/extending.md run as printed."""

import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_examples_run_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/gate.py", tmp_path)
    page = (ROOT / "docs/extending.md").read_text()
    namespace = {}
    for filename, code in re.findall(r'^```python(?: title="(\S+)")?\n(.*?)^```', page, re.S | re.M):
        if filename:
            Path(filename).write_text(code)
        else:
            exec(code, namespace)
    assert len(list(tmp_path.glob("data/runs/*/*/*.json"))) == 2
