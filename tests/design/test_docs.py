"""The manual's examples run, and print what it says that they print."""

import doctest
import re
import sys
from pathlib import Path

import pytest

import verify.__main__
from design import schemes
from design.__main__ import commands

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [
    "arrays",
    "recovery",
    "catalogue",
    "scheme",
    "designing",
    "plan-format",
    "adding-a-scheme",
    "when-coding-pays",
    "planner",
    "faults",
]
COMMANDS = {"design": commands, "verify": verify.__main__.command}
# These take seconds, and have tests of their own.
SLOW = ("draw --K 24", "--catalogue")


@pytest.fixture
def added_schemes(tmp_path, monkeypatch):
    """Let the scratch folder's design/schemes stand for the package's."""
    monkeypatch.setattr(schemes, "__path__", [*schemes.__path__, str(tmp_path / "design/schemes")])
    forget_schemes()
    yield
    forget_schemes()


def forget_schemes():
    schemes.every.cache_clear()
    for name in ("halves", "combining"):
        sys.modules.pop(f"design.schemes.{name}", None)


@pytest.mark.usefixtures("added_schemes")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    for name, content in re.findall(r"Save \w+ as `(\S+)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, encoding="utf-8")
    examples = re.findall(r"^\$ python -m (\w+) (.*)\n([^$`]*)", text, re.MULTILINE)
    assert examples
    for module, line, shown in examples:
        if not line.startswith(SLOW):
            status, out, err = run(line, COMMANDS[module])
            assert status == 0, (line, err)
            assert shown in ("", out), line
    session = "\n".join(re.findall(r"```pycon\n(.*?)```", text, re.DOTALL))
    example = doctest.DocTestParser().get_doctest(session, {}, page, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
