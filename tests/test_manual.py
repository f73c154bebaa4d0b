"""The manual's examples run and print what it shows, and all that it points to exists.

A page's examples run in order, in one scratch folder. Three kinds of code block are run:

    console   each `$` line is a command, and `...` in its output stands for any text
    pycon     a doctest
    python    a program, unless the line above it asks the reader to save it

An `sh` block needs a cluster or takes long, so only its options are checked.
"""

import doctest
import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

import design.__main__
import executor.__main__
import verify.__main__
from design import cli
from executor.lab.cluster import environment
from tests.executor import data

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = ("design", "verify", "executor")
COMMANDS = {
    "design": design.__main__.commands,
    "verify": verify.__main__.command,
    "executor": executor.__main__.commands,
}
#: It takes seconds, and has a test of its own.
SLOW = "python -m verify --catalogue"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    saved_as: str
    language: str
    text: str


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    pattern = r"(?:Save \w+ as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```"
    return [Block(*found) for found in re.findall(pattern, read(page), re.DOTALL | re.MULTILINE)]


def prose(page):
    return re.sub(r"^```.*?^```", "", read(page), flags=re.DOTALL | re.MULTILINE)


class Reader:
    """Types a page's examples in a scratch checkout."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.capsys = capsys
        self.names = {}
        #: A module that a page adds to a package is seen only by a new process.
        self.has_own_package = False

    def follow(self, page):
        for block in blocks(page):
            if block.saved_as:
                self.save(block.saved_as, block.text)
            elif block.language == "console":
                self.check_session(block.text)
            elif block.language == "pycon":
                self.check_doctest(block.text, page.name)
            elif block.language == "python":
                self.save("example.py", block.text)
                self.shell("python example.py")

    def save(self, name, text):
        package = name.split("/")[0]
        if package in PACKAGES:
            shutil.copytree(ROOT / package, self.folder / package, dirs_exist_ok=True)
            self.has_own_package = True
        (self.folder / name).write_text(text, encoding="utf-8")

    def check_session(self, text):
        for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
            if line == SLOW:
                continue
            printed = self.type(line)
            stretches = re.split(r"^\.\.\.\n|\.\.\.", shown or "...", flags=re.MULTILINE)
            pattern = ".*".join(map(re.escape, stretches))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"{line}\n{printed}"

    def check_doctest(self, text, name):
        example = doctest.DocTestParser().get_doctest(text, self.names, name, None, 0)
        assert doctest.DocTestRunner().run(example, clear_globs=False).failed == 0
        self.names = example.globs

    def type(self, line):
        """Commands that need no cluster run in this process, which is much quicker."""
        if self.has_own_package or not re.match("python -m (design|verify) ", line):
            return self.shell(line)
        arguments = shlex.split(line)[2:]
        self.monkeypatch.setattr("sys.argv", arguments)
        with pytest.raises(SystemExit) as stop:
            cli.main(COMMANDS[arguments[0]])
        printed, errors = self.capsys.readouterr()
        is_refuted = "Verdict: refuted" in printed
        assert stop.value.code == (1 if is_refuted else 0), f"{line}\n{errors}"
        return printed

    def shell(self, line):
        line = line.replace("python ", f"{shlex.quote(sys.executable)} ")
        done = subprocess.run(line, shell=True, env=environment(), capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stdout}{done.stderr}"
        self.printed = done.stdout
        return done.stdout


@pytest.fixture
def reader(tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("images"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    # What is printed must not depend on how busy the machine is.
    monkeypatch.setattr("verify.kernel.prover.WHOLE_SECONDS", 60)
    return Reader(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "first-job.md"], ids=lambda page: page.name
)
def test_the_examples_print_what_is_shown(page, reader):
    reader.follow(page)


def test_the_first_job_gives_the_right_counts(reader, tmp_path):
    reader.follow(ROOT / "docs/first-job.md")
    words = data.word_counts(tmp_path / "docs")
    assert data.read_counts(tmp_path / "counts") == words
    lengths = Counter(map(len, words.elements()))
    assert dict(map(json.loads, data.read_output(tmp_path / "lengths").splitlines())) == lengths
    assert reader.printed == f"{sorted(lengths.items())[:3]}\n"


def test_the_readmes_first_command(reader, tmp_path):
    (line,) = re.findall(r"pip install \. && (.*)", read(ROOT / "README.md"))
    assert "Verdict: proved" in reader.shell(line)
    assert data.read_counts(tmp_path / "counts") == data.word_counts(tmp_path / "docs")


@each_page
def test_every_option_of_a_command_exists(page):
    not_run = prose(page) + "".join(block.text for block in blocks(page) if block.language == "sh")
    for package, line in re.findall(r"python -m (design|verify|executor) ([^|&`\n]*)", not_run):
        words = line.split()
        command = COMMANDS[package]
        if package != "verify":
            command = command.commands[words[0]]
        known = {"--help"}
        for parameter in command.params:
            known.update(parameter.opts, parameter.secondary_opts)
        assert {word for word in words if word.startswith("--")} <= known, line


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r'(?:\]\(|src=")([^)#"]*)#?([^)"]*)', prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{file}#{anchor}"


@each_page
def test_source_paths_exist(page):
    added = {block.saved_as for block in blocks(page)}
    source_path = r"(?<![\w/.])(?:design|verify|executor|examples|tests)/[\w/.]*\w"
    for path in re.findall(source_path, read(page)):
        assert path in added or (ROOT / path).exists(), path
    for module in re.findall(r"python -m examples\.(\w+)", read(page)):
        assert (ROOT / "examples" / f"{module}.py").exists(), module


def test_every_picture_is_shown():
    manual = "".join(map(read, PAGES))
    for picture in ROOT.glob("docs/images/*"):
        assert f"images/{picture.name}" in manual


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", read(ROOT / "README.md"))
    assert set(listed) == {page.name for page in PAGES[1:]}
