"""The programs of 0.2.0's manual run unchanged. Each file holds one page's blocks, in order."""

from pathlib import Path

import pytest

from tests.processes import run_python

PAGES = sorted((Path(__file__).parent / "0.2.0" / "manual").glob("*.txt"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(page.read_text())
    run_python("page.py")
