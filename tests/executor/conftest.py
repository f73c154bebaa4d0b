import json
import signal
from typing import NamedTuple

import pytest

from design import cli
from executor.__main__ import commands
from tests.executor import data


@pytest.fixture
def text(tmp_path):
    return data.write_text(tmp_path / "text")


@pytest.fixture
def records(tmp_path):
    return data.write_records(tmp_path / "records")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `python -m executor` in this process. Strings are split into words, and paths are not."""

    def command(*words):
        split = (word.split() if isinstance(word, str) else [str(word)] for word in words)
        monkeypatch.setattr("sys.argv", ["executor", *(word for some in split for word in some)])
        with pytest.raises(SystemExit) as stop:
            cli.main(commands)
        return Ended(stop.value.code, *capsys.readouterr())

    before = signal.getsignal(signal.SIGTERM)
    yield command
    signal.signal(signal.SIGTERM, before)
