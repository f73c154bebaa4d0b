import json
from typing import NamedTuple

import pytest

import design
from design import cli
from tests.verify import plans
from verify.__main__ import command


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)

    @property
    def lines(self):
        """The output without its alignment."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Whether whole views are checked must not depend on how busy the machine is."""
    monkeypatch.setattr("verify.kernel.prover.WHOLE_SECONDS", 60)


@pytest.fixture
def k5():
    return design.load(plans.K5)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder. A `plan` is saved there and given as --plan."""
    monkeypatch.chdir(tmp_path)

    def run(line="", *more, plan=None):
        if plan is not None:
            design.save(plan, "given.json")
            line = f"--plan given.json {line}"
        monkeypatch.setattr("sys.argv", ["verify", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            cli.main(command)
        return Result(stop.value.code, *capsys.readouterr())

    return run
