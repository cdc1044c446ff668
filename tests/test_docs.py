"""Runs the Python blocks of each page, in order, in a fresh process."""

import graphlib
import importlib
import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import tilewright as tw
from tilewright import script
from tilewright.schedule.trace import PRIMITIVES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def test_the_api_reference_is_current_and_every_public_name_has_a_docstring():
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    assert generator["page"]() == generator["PAGE"].read_text(encoding="utf-8"), "run `make api`"
    for module in map(importlib.import_module, generator["MODULES"]):
        for name, value in ((name, getattr(module, name)) for name in module.__all__):
            if inspect.isclass(value):
                assert not (value.__doc__ or f"{name}(").startswith(f"{name}("), name
                methods = [(member, each) for member, each in generator["members"](value) if inspect.isfunction(each)]
                assert [member for member, each in methods if not inspect.getdoc(each)] == [], name
            elif callable(value):
                assert inspect.getdoc(value), name


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("tilewright", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_only_back_ends_and_hardware_ask_which_kind_a_target_is():
    source = Path(tw.__file__).parent
    reaches_in = r"from tilewright\.backends\.(cpu|cuda)(?!\.support)"
    asks = re.compile(rf"(isinstance|cast)\(.*\b[CG]puTarget\b|\.backend (==|!=|in) |{reaches_in}")
    files = (each for each in source.rglob("*.py") if each.relative_to(source).parts[0] not in ("backends", "hardware"))
    assert [str(each) for each in files if asks.search(each.read_text())] == []
