"""Which files a pattern means, and which batch gets them."""

import os
import shutil
import subprocess
import zipfile
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

import design
from design import InputError
from design.plan import Batch
from executor.io.listing import absolute, list_files
from tests.executor.io.helpers import PLAN, TEXT, blocks, files, make, read


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder whose own name looks like a glob."""
    (tmp_path / "run[1]").mkdir()
    make(tmp_path, "run1/a.txt")
    monkeypatch.chdir(tmp_path / "run[1]")
    return tmp_path / "run[1]"


def names(*patterns):
    return read(*patterns).split()


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "pattern",
    [
        *("*.txt", "?.*", "[ab].*", "[!a].*", "[^a].*", ".*.txt", "*/*.txt", "*/", "l*/*"),
        *(".git/*", ".*/*.txt", "*/.*", "**/.git/*", "sub/**/*.txt", "sub/**", "link/../*.txt"),
    ],
)
def test_a_glob_means_what_it_does_in_a_shell(pattern, here):
    make(here, "a.txt", "b.log", ".c.txt", ".git/d.txt", "sub/e.txt", "sub/.f", "sub/.old/g.txt")
    make(here, "sub/deep/h.txt", "../far/away/i.txt", "../far/j.txt")
    (here / "link").symlink_to("../far/away")
    script = f"for p in {pattern}; do if [ -d $p ]; then cat $p/**/* 2>&-; else cat $p; fi; done"
    shell = subprocess.run(["bash", "-O", "globstar", "-c", script], capture_output=True, text=True)
    assert sorted(names(pattern)) == sorted({*shell.stdout.split()})


def test_links_are_followed_but_not_in_circles(here):
    make(here, "data/a.txt", "more/b.txt")
    (here / "data/more").symlink_to("../more")
    (here / "more/back").symlink_to("../data")
    (here / "data/up").symlink_to("..")
    for pattern in ("data", "data/**/*.txt", "data/**/*"):
        assert names(pattern) == ["data/a.txt", "more/b.txt"]


def test_a_broken_link_is_named(here):
    make(here, "a.txt")
    (here / "b.txt").symlink_to("gone")
    with pytest.raises(InputError, match=r"cannot list .*b\.txt"):
        names(".")


@pytest.mark.parametrize("link", ["b", "c/log.txt"])
def test_a_glob_does_not_pass_over_a_broken_link(link, here):
    make(here, "a/log.txt", "c/other")
    (here / link).symlink_to("gone")
    with pytest.raises(InputError, match=f"{link} is a link that leads nowhere"):
        names("*/log.txt")


def test_a_glob_does_not_pass_over_a_forbidden_folder(here, monkeypatch):
    def stat(path, real=os.stat, **options):  # permissions do not bind root
        if "/b/" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return real(path, **options)

    make(here, "a/log.txt", "b/log.txt")
    monkeypatch.setattr(os, "stat", stat)
    with pytest.raises(InputError, match=r"Permission denied: .*b/log.txt"):
        names("*/log.txt")


@pytest.mark.skipif(not Path("/proc/version").exists(), reason="needs /proc")
def test_a_file_that_is_listed_as_empty_and_is_not_is_refused():
    with pytest.raises(InputError, match="/proc/version is listed as empty, but is not"):
        names("/proc/version")


def test_markers_are_read_only_by_name(here):
    data = ["_2024/a", "_SUCCESS_RATES", "_data.txt", "_staging-notes", "b/_logs", "part-00000"]
    markers = ["_SUCCESS", "b/_SUCCESS", "_temporary/0/a", "_logs/a", "_committed_17"]
    make(here, *data, *markers, "_staging-3f/part-00000", "_staging-3f.a1.lock")
    make(here, "_staging-3f." + "a1" * 8)
    for pattern in (".", "*", "**", "**/*"):
        assert names(pattern) == data
    assert names("_SUCCESS", "_logs", "_temporary/*/a") == ["_SUCCESS", "_logs/a", "_temporary/0/a"]


def test_order_and_repeats(here):
    make(here, "a.txt", "b.log", "sub/c.txt")
    assert names("b.log", ".", "./sub/../a.txt") == ["b.log", "a.txt", "sub/c.txt"]
    with pytest.raises(InputError, match=r"no input file matches .*\*\.csv"):
        names("a.txt", "*.csv")


def test_local_urls(here):
    make(here, "a b/c.txt")
    assert read(f"file://{here}/a b") == read((here / "a b").as_uri()) == "a b/c.txt\n"
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.writestr("in/x.txt", TEXT)
        archive.writestr("in/.y.txt", "hidden")
    for members in ("*/*.txt", "in", "in/x.txt", ""):
        assert read(f"zip://{members}::{here}/all.zip") == TEXT


@pytest.mark.parametrize(
    ("pattern", "literal", "other"),
    [("log[1].txt", "log[1].txt", "log1.txt"), ("day[1]/*", "day[1]/a", "day1/a")],
)
def test_a_name_that_one_worker_has_is_no_glob_on_the_others(pattern, literal, other, here):
    intake = files(pattern)
    make(here, other)
    lacking = list_files(intake.patterns)
    assert [*intake.sizes(lacking)] == [str(here / other)]
    make(here, literal)
    assert [*intake.sizes(lacking, list_files(intake.patterns))] == [str(here / literal)]


@pytest.mark.parametrize(
    ("kind", "own"), [("ext4", True), ("fuseblk", True), ("nfs4", False), ("fuse.sshfs", False)]
)
def test_a_network_mount_is_no_disk_of_ones_own(kind, own, tmp_path, monkeypatch):
    mounts = {"/": "xfs", str(tmp_path.resolve() / "mount"): kind}
    table = [SimpleNamespace(mountpoint=at, fstype=fstype) for at, fstype in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: table)
    make(tmp_path, "mount/a")
    (tmp_path / "link").symlink_to("mount/a")
    (found,) = list_files([absolute(tmp_path / "link")])
    assert [info.own_disk for info in found.values()] == [own]
    assert read(tmp_path / "link") == "mount/a\n"


def uneven_files(folder, count):
    for number in range(count):
        (folder / f"{number:02}").write_text(f"{number:02}\n" * number**2)


def test_with_M_each_batch_is_whole_files(here, caplog):
    uneven_files(here, 12)
    batches = files(".").cut(design.build(5, 0.6, r_star=2, M=12)).batches
    held = [[int(Path(piece.name).name) for piece in pieces] for pieces in batches.values()]
    assert held == [[1], [2, 3], [4, 5], [6, 7], [8, 9], [10, 11]]  # file 0 is empty
    assert all((p.start, p.stop) == (0, p.size) for pieces in batches.values() for p in pieces)
    assert not caplog.text


def test_another_number_of_files_than_M_is_cut_by_bytes_with_a_notice(here, caplog):
    uneven_files(here, 11)
    assert read(".", plan=design.build(5, 0.6, r_star=2, M=12)) == read(".")
    assert "M = 12 files, but the input has 11" in caplog.text


def test_each_job_reads_its_own_input_or_an_equal_slice(here):
    batches = tuple(Batch(Fraction(1, 2), ("f1",), job) for job in (0, 1, 0, 1))
    plan = replace(PLAN, batches=batches, messages=(), sums=True)
    (here / "a").write_text("1\n2\n")
    (here / "b").write_text("3\n4\n5\n6\n7\n8\n")
    assert blocks(files("a", "b").cut(plan)) == ["1\n", "3\n4\n5\n", "2\n", "6\n7\n8\n"]
    assert blocks(files("a", "a").cut(plan)) == ["1\n", "1\n", "2\n", "2\n"]
    assert blocks(files(".").cut(plan)) == ["1\n2\n", "5\n6\n", "3\n4\n", "7\n8\n"]
