import pytest

import design
from design import cli
from design.__main__ import commands
from tests.design.cases import K5


@pytest.fixture
def k5():
    return design.load(K5)


@pytest.fixture
def write(tmp_path):
    def write(text):
        path = tmp_path / "input"
        path.write_bytes(text.encode())
        return path

    return write


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run a command in a scratch folder, and give its exit status, stdout and stderr."""

    def run(line, command=commands):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["design", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main(command)
        return stop.value.code, *capsys.readouterr()

    return run
