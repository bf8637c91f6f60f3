"""The README's example runs, and the pages link to files that exist."""

import re
from pathlib import Path

import pytest

import actfuse
from actfuse.kernels.launch import record_launches

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S)
    names = {}
    with record_launches() as launches:
        exec(example, names)
    assert names["y"].shape == (8, 65, 192)
    assert bool(launches) == (actfuse.backend("cpu") != "eager")
    assert "MLPs fused: 12, left: 0" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
