"""The manual's commands and the examples run, and print what the manual says."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "proofs.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("session", blocks("console"), ids=lambda text: text.split("\n")[0][2:60])
def test_commands_print_what_is_shown(run, session):
    shutil.copytree(ROOT / "examples", "examples")
    for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
        if line.startswith("python -m verify "):
            printed = run(line.removeprefix("python -m verify ")).out
        else:
            printed = subprocess.check_output(line, shell=True, text=True)
        assert re.fullmatch(".*".join(map(re.escape, shown.split("...\n"))), printed, re.DOTALL)


def test_python_example():
    (program,) = blocks("python")
    names = {}
    exec(program, names)
    assert names["proof"].verdict == "proved"


def test_check_scheme(capsys):
    runpy.run_path(str(ROOT / "examples" / "check_scheme.py"), run_name="__main__")
    first, *steps, second, failure = capsys.readouterr().out.splitlines()
    assert (first, len(steps)) == ("As written: proved, L = 1/6 with 3 batches", 6)
    assert second.startswith("With a misprint: refuted")
    assert failure.startswith("  A, function 0 on batch 2")


def test_benchmark_agrees_with_its_peer():
    script = ROOT / "examples" / "benchmark_verify.py"
    table = subprocess.check_output([sys.executable, script, "tiny", "--runs", "1"])
    assert table.splitlines()[-1].startswith(b"| tiny | 2 | proved |")
