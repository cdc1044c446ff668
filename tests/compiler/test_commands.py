import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from compiler.kit import matmul, small

import tilewright as tw
from tilewright.cli import main
from tilewright.tuning import checking

ROOT = Path(__file__).parents[2]
SOFTMAX = f"{ROOT / 'examples/rows.py'}:softmax"


@pytest.fixture
def command(capsys):
    def call(*words):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, words)))
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_run_checks_and_reports_a_rate(command, tmp_path):
    np.save(tmp_path / "x.npy", small(9, 40))
    status, text = command("run", SOFTMAX, "--input", f"X={tmp_path / 'x.npy'}", "--json")
    report = json.loads(text)
    assert status == 0 and report["correct"] and report["bytes"] == 2 * 9 * 40 * 4 and report["share"] > 0


def test_a_result_outside_the_tolerance_is_status_1(command):
    status, text = command("run", SOFTMAX, "--rtol", 0, "--atol", 0)
    assert status == 1 and "WRONG" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "missing.py"], "no file"),
        (["run", ROOT / "examples/rows.py"], "choose one of softmax, rms_norm"),
        (["run", SOFTMAX, "--size", "q=3"], "no size `q`"),
        (["run", SOFTMAX, "--input", f"X={ROOT / 'README.md'}"], "cannot read"),
        (["show", SOFTMAX, "-s", "asm", "--target", "gpu"], "unknown target"),
    ],
)
def test_bad_input_is_status_2(command, words, message):
    status, text = command(*words)
    assert status == 2 and message in text and "Traceback" not in text


@pytest.mark.parametrize(
    ("stage", "text"), [("ir", "T.block"), ("schedule", "sch.vectorize"), ("llvm", "define"), ("asm", ".globl")]
)
def test_show(command, stage, text):
    status, shown = command("show", SOFTMAX, "--stage", stage)
    assert status == 0 and text in shown


@pytest.mark.parametrize(("place", "value"), [((-1, 3), 1e3), ((2, -1), 1e3), ((5, 6), np.nan)])
def test_a_sampled_check_sees_edges_and_poison(monkeypatch, place, value):
    monkeypatch.setattr(checking, "_AFFORDABLE_STEPS", 1000)
    func = matmul(40, 50, 30)
    kernel, reference = tw.jit(func), checking.Reference(func, checking.example_arguments(func))

    def faulty(*arrays):
        kernel(*arrays)
        arrays[-1][place] = value

    assert "sampled" in reference.check(kernel).message and reference.check(kernel).ok
    assert not reference.check(faulty).ok


def test_the_installed_package_runs_the_main_job_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", ROOT], check=True
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PATH": ""}
    code = "import tilewright.cli as cli; print(cli.__file__); "
    code += f"cli.main(['run', {str(ROOT / 'examples/matmul_bias.py')!r}])"
    text = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert str(tmp_path) in text and "outputs match" in text and "GFLOP/s" in text
    assert (tmp_path / "site/tilewright/py.typed").exists()
