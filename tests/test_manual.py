"""The README and the first job, typed into a shell as they are printed; and the manual's links."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from executor.lab.cluster import environment
from tests.executor import data

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture
def shell(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("images"))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = environment(PATH=path)

    def shell(line):
        return subprocess.check_output(line, shell=True, cwd=tmp_path, env=env).decode()

    return shell


def test_the_readmes_commands(shell, tmp_path):
    (main_job,) = re.findall(r"pip install \. && (.*)", read("README.md"))
    assert "Verdict: proved" in shell(main_job)
    assert data.read_counts(tmp_path / "counts") == data.word_counts(tmp_path / "docs")
    assert "Recommended: --K 8" in shell(*re.findall("`(.*design advise.*)`", read("README.md")))


def test_a_first_job(shell, tmp_path):
    page = read("docs/first-job.md")
    for name, content in re.findall(r"Save this as `(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(content, encoding="utf-8")
    *_, printed = map(shell, re.findall(r"^\$ (.*)", page, re.MULTILINE))
    lengths = Counter(map(len, data.word_counts(tmp_path / "docs").elements()))
    assert dict(map(json.loads, data.read_output(tmp_path / "lengths").splitlines())) == lengths
    assert printed == f"{sorted(lengths.items())[:3]}\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", read(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*)\) \|", read("README.md"), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]
