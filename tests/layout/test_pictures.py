import html
import json
import os
import random
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from layout.samples import EXAMPLES, encoding, holdings, random_encoding

from tilewright import layout as L
from tilewright.cli import main

SVG = "{http://www.w3.org/2000/svg}"
HUGE = encoding([[1 << 20, 8], [4, 1 << 20]], [[(1, 1), (2, 0)]], [(1, 0), (2, 1)])
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(["layout", *map(str, words)])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("seed", range(20))
def test_every_cell_names_its_first_owner(seed):
    e = random_encoding(random.Random(seed), ps=2)
    first = {x: (*p, register) for (p, register), x in sorted(holdings(e).items(), reverse=True)}
    tips = [tip.text.split(", bank")[0] for tip in ElementTree.fromstring(L.to_svg(e)).iter(f"{SVG}title")]
    assert sorted(tips) == sorted("{}: warp {}, lane {}, register {}".format(list(x), *o) for x, o in first.items())


def test_a_large_tile_is_drawn_in_blocks():
    picture = ElementTree.fromstring(L.to_svg(L.get_preset("rmsnorm"), thread=74))
    (chosen,) = picture.iterfind(f".//{SVG}g[@class='thread chosen']/{SVG}path")
    assert chosen[0].text == "warp 1, lane 10"
    corners = {(int(x) // 4, int(y) // 4) for x, y in re.findall(r"M(\d+) (\d+)h16v16", chosen.get("d"))}
    assert corners == {(64 * i + 40, 64 * j + 4) for i in range(4) for j in range(4)}


def test_a_title_stays_text():
    title, e = '</title><script>"$data" & \x1b', L.get_preset("mma-m16n8k16-c")
    assert ElementTree.fromstring(L.to_svg(e, title=title)).find(f"{SVG}text").text == title[:-1] + "\\x1b"
    page = L.to_html(e, title=title)
    assert page.count("<script>") == 1
    assert re.findall(r"https?://[^\"]*", page) == [SVG[1:-1]]


def test_notebooks():
    assert "<svg" in L.get_preset("mma-m16n8k16-a")._repr_html_()
    assert "<svg" not in HUGE._repr_html_() and "8388608 × 4194304" in HUGE._repr_html_()
    padded = L.make_single_stage_tensor_adaptor([L.PadTransform(2, 1, 0)], [[0]], [[0]])
    assert "<td>pad</td><td>0</td><td>1</td>" in padded._repr_html_()


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_pointing_in_a_browser(tmp_path):
    point = """<script>
        const at = new DOMPoint(105.5 * size, 135.5 * size).matrixTransform(grid.getScreenCTM());
        picture.dispatchEvent(new PointerEvent("pointermove", { clientX: at.x, clientY: at.y }));
    </script>"""
    page = tmp_path / "page.html"
    page.write_text(L.to_html(L.get_preset("rmsnorm")).replace("</body>", point + "</body>"), encoding="utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    dom = html.unescape(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert ">[135, 105]: warp 1, lane 10, register 181, bank 9<" in dom
    marked = re.findall(r"M(\d+) (\d+)", re.search(r'id="marks" d="([^"]*)"', dom)[1])
    offsets = [64 * i + j for i in range(4) for j in range(4)]
    assert {(int(y) // 4, int(x) // 4) for x, y in marked} == {(4 + i, 40 + j) for i in offsets for j in offsets}


def test_the_command_explains_and_draws(run, tmp_path):
    status, out, _ = run("mma-m16n8k16-c", "--thread", 5, "--svg", tmp_path / "c.svg", "--html", tmp_path / "c.html")
    assert status == 0 and "row      = 8 * y0 + (lane // 4)" in out
    assert " 9  4:2  4:3  5:2* 5:3* 6:2  6:3  7:2  7:3" in out
    assert "T31" in (tmp_path / "c.svg").read_text("utf-8") and "<script>" in (tmp_path / "c.html").read_text("utf-8")


def test_presets_are_listed_and_all_work(run):
    assert list(json.loads(run("--json")[1])["presets"]) == L.preset_names()
    assert all(run(name)[0] == 0 for name in L.preset_names())
    assert L.parse_encoding(run("rmsnorm", "-D", "S::Repeat_M=1", "--to", "cpp")[1]).x_lengths == (64, 256)


def test_json(run):
    facts = json.loads(run("rmsnorm", "--element", "135,104", "--json")[1])
    assert facts["owners"] == [{"partition": [1, 10], "y": [2, 3, 1, 0], "register": 180}]
    assert (facts["version"], facts["vector_width"], facts["coalescing"]["sectors"]) == (1, 4, 32)


def test_a_conflict_is_a_negative_answer(run):
    words = [EXAMPLES / "ldmatrix_reader.hpp", "--writer", EXAMPLES / "tile_writer.hpp", "--dtype", "f16"]
    status, out, _ = run(*words, "--json")
    banks = json.loads(out)["banks"]
    assert (status, banks["read"]["collision"]["lanes"]) == (1, list(range(8)))
    assert banks["fix"]["steps"] == [{"kind": "swizzle", "bits": 3, "base": 3, "shift": 3}]
    assert run(*words, "--swizzle", "3,3,3")[0] == 0


def test_a_huge_tile_is_summarised_and_its_picture_refused(run, tmp_path):
    source = tmp_path / "huge.hpp"
    source.write_text(L.to_cpp(HUGE))
    status, out, _ = run(source)
    assert status == 0 and "Shown: the first 32 rows" in out
    status, _, error = run(source, "--svg", tmp_path / "huge.svg")
    assert status == 2 and "can be drawn" in error and not (tmp_path / "huge.svg").exists()
    source.write_text(L.to_cpp(L.get_preset("mma-m16n8k16-c")))
    assert run(source, "--svg", source)[0] == 2 and source.read_text().startswith("tile_distribution")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.hpp", "neither a file nor a preset"),
        ("rmsnorm -D Vector_M", "NAME=INTEGER"),
        ("rmsnorm -D Vector=2", "no variable 'Vector'"),
        ("rmsnorm --element 1", "--element must be 2 numbers"),
        ("rmsnorm --thread 256", "--thread must be from 0 to 255, got 256"),
        ("rmsnorm --dtype real", "got 'real'"),
        ("rmsnorm --swizzle 3,3,1", "shift must be at least 3, got 1"),
        ("rmsnorm -D Vector_M=3 --to triton", "powers of two"),
    ],
)
def test_bad_input(run, words, message):
    status, out, error = run(*words.split())
    assert (status, out) == (2, "") and message in error
