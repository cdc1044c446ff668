"""Runs the Python blocks of each page, in order, in a fresh process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import script
from tilewright.schedule.trace import PRIMITIVES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE = {page.name: "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, code in CODE.items() if code])
def test_the_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(CODE[page])
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_primitive_is_in_the_reference():
    text = (ROOT / "docs/primitives.md").read_text()
    assert {name for name in PRIMITIVES if f"`{name}" not in text} == set()


@pytest.mark.parametrize("module", [tw, script])
def test_every_public_name_exists(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
