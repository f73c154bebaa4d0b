"""The example and the benchmark of the prover run."""

import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
