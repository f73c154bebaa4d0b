"""The commands of "claim by claim" print what the page shows, and draw its pictures."""

import re
from pathlib import Path

import pytest

import design.__main__
import verify.__main__
from design import cli

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "claims.md").read_text(encoding="utf-8")
COMMANDS = {"design": design.__main__.commands, "verify": verify.__main__.command}
EXAMPLES = re.findall(r"^\$ python -m (design|verify) (.*)\n([^$`]*)", PAGE, re.MULTILINE)


@pytest.mark.parametrize(("module", "line", "shown"), EXAMPLES, ids=[e[1][:40] for e in EXAMPLES])
def test_a_command_prints_what_is_shown(module, line, shown, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [module, *line.split()])
    with pytest.raises(SystemExit) as stop:
        cli.main(COMMANDS[module])
    assert stop.value.code == 0
    pattern = ".*".join(map(re.escape, (shown or "...\n").split("...\n")))
    assert re.fullmatch(pattern, capsys.readouterr().out, re.DOTALL)
    for picture in re.findall(r"\S+\.png", line):
        assert (tmp_path / picture).read_bytes().startswith(b"\x89PNG")
        assert f"images/{picture}" in PAGE
        assert (DOCS / "images" / picture).exists()
