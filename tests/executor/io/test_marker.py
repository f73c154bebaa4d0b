"""What `_SUCCESS` says, what it lets a later job delete, and reading an output by it."""

import json
import os
import secrets
import shutil

import pytest

import design
import executor
from design import InputError
from tests.executor.io.disks import EARLIER, LATER, LAYOUTS, Job, finish

TWO = design.build(3, 2 / 3, r_star=1)


def write(root, label, functions=LATER, layout="shared", **options):
    finish(Job(root, LAYOUTS[layout], label, **options).run(functions))


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("" if name == "_SUCCESS" else "mine")


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("earlier", ["none", "named", "empty marker"])
def test_only_what_a_job_wrote_is_deleted(earlier, tmp_path):
    mine = ["_staging-notes.txt", "_staging-2024/orders.csv", "_staging-1.lock", "part-20241231/a"]
    mine += ["part-20250101", "part-00007/a", f"_staging-{secrets.token_hex(20)}/disk-0"]
    if earlier == "named":
        write(tmp_path, "old", EARLIER)
        mine.append("part-10115")
    elif earlier == "empty marker":
        make(tmp_path / "x", "_SUCCESS", "part-00000", "part-00004")
    make(tmp_path / "x", *mine)
    before = files(tmp_path)
    with pytest.raises(InputError, match="is not empty; pass"):
        write(tmp_path, "new", overwrite=False)
    assert files(tmp_path) == before
    write(tmp_path, "new")
    assert files(tmp_path / "x") == sorted([*mine, "_SUCCESS", "part-00000", "part-00001"])


@pytest.mark.parametrize(
    ("earlier", "name"),
    [(None, "part-00001/a"), (None, "_SUCCESS/a"), (None, "part-00002"), (LATER, "part-00002")],
)
def test_what_is_in_the_way_and_not_ours_is_refused(earlier, name, tmp_path):
    if earlier:
        write(tmp_path, "old", earlier)
    make(tmp_path / "x", name)
    before = files(tmp_path)
    with pytest.raises(InputError, match=f"{name.removesuffix('/a')} in .* is in the way"):
        write(tmp_path, "new", EARLIER if earlier else LATER)
    assert files(tmp_path) == before


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_everything_is_on_the_disk_before_the_marker_appears(tmp_path, monkeypatch):
    folder = tmp_path / "x"
    flushed, listings = set(), []

    def fsync(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}") == str(folder):
            listings.append(sorted(n for n in os.listdir(folder) if "staging" not in n))
        if not (folder / "_SUCCESS").exists():
            status = os.fstat(descriptor)
            flushed.add((status.st_ino, status.st_size))

    monkeypatch.setattr(os, "fsync", fsync)
    write(tmp_path, "new")
    assert {(path.stat().st_ino, path.stat().st_size) for path in folder.iterdir()} <= flushed
    parts = ["part-00000", "part-00001"]
    assert listings[-2:] == [parts, ["_SUCCESS", *parts]]


def test_words_stay_text(client, tmp_path, out):
    words = ["NA", "null", '"', '"a', "1", "007", "1e3", "True", "nan", "#", "[1]", "é", "\\", "\0"]
    (tmp_path / "in").write_text(" ".join(words * 2))
    executor.run("wordcount", tmp_path / "in", out, plan=TWO, client=client)
    table = executor.read_output(out)
    assert dict(table.values) == dict.fromkeys(words, 2)
    assert table.result.dtype == "int64"
    (out / "_SUCCESS").write_text("")
    assert executor.read_output(f"file://{out}").equals(table)


def test_json_results_keep_their_types(client, tmp_path, out):
    results = {"NA": 2**63 + 1, "a\tb\u2028": 0.5, "2024-01-01": None, 7: {"x": [1]}}
    (tmp_path / "in").write_text("line")
    job = executor.MapReduce(lambda line: results.items(), lambda key, values: next(iter(values)))
    executor.run(job, tmp_path / "in", out, plan=TWO, client=client)
    assert dict(executor.read_output(out).values) == results


def test_only_one_whole_run_is_read(tmp_path):
    x, y = tmp_path / "x", tmp_path / "y"
    write(tmp_path, "1", layout="private")
    shutil.copytree(y, tmp_path / "stale")
    write(tmp_path, "2", layout="private")
    assert list(json.loads((x / "_SUCCESS").read_text())["parts"]) == ["part-00000", "part-00001"]
    assert executor.read_output([x, y]).to_dict("list") == {"result": [2, 2]}
    with pytest.raises(InputError, match="part-00000 is missing"):
        executor.read_output(x)
    with pytest.raises(InputError, match="different runs"):
        executor.read_output([x, tmp_path / "stale"])
    shutil.copy(tmp_path / "stale/part-00000", x)
    with pytest.raises(
        InputError, match=r"part-00000 in .* is not the one that its _SUCCESS names"
    ):
        executor.read_output(x)
    (x / "_SUCCESS").write_text('{"format": "coded-shuffle-output"')
    with pytest.raises(InputError, match="is damaged"):
        executor.read_output(x)
    (x / "_SUCCESS").unlink()
    with pytest.raises(InputError, match="has no _SUCCESS"):
        executor.read_output(x)
