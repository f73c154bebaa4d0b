"""The commit, interrupted in every way at every step, on disks and on an object store."""

import asyncio
import errno
import re
from contextlib import suppress
from itertools import count

import pytest

from design import InputError
from executor.io import commit, output
from executor.io.output import OutputError
from executor.io.stores import DiskStore, UrlStore
from tests.executor.io.disks import (
    EARLIER,
    LATER,
    LAYOUTS,
    Job,
    Killed,
    before_each_change,
    finish,
    parts,
    sealed,
    staging,
    whole,
)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(DiskStore, "lingering", 0)
    monkeypatch.setattr(UrlStore, "lingering", 0)
    monkeypatch.setattr(output, "SECOND_LOOK", 0)
    monkeypatch.setattr("executor.io.staging.RETRIES", (0,))
    monkeypatch.setattr("os.fsync", lambda file: None)


@pytest.fixture(params=["shared", "private", "bucket"])
def layout(request):
    return LAYOUTS[request.param]


class Scene:
    """An old output, and a new job that has written its parts. `fault` comes at the n-th tick."""

    def __init__(self, root, layout, n):
        self.root, self.layout, self.disks = root, layout, {*layout.values()}
        self._left, self.fault = n, self.die
        for server, (function,) in EARLIER.items():
            (root / layout[server]).mkdir(parents=True, exist_ok=True)
            (root / layout[server] / f"part-{function:05}").write_text("old")
            (root / layout[server] / "_SUCCESS").touch()
        self.job = Job(root, layout, "new")
        finish(self.job.write(LATER))

    @property
    def struck(self):
        return self._left < 0

    def die(self):
        raise Killed

    def tick(self):
        self.check_markers()
        self._left -= 1
        if self._left == -1:
            self.fault()

    def check_markers(self):
        if sealed(self.root, self.disks):
            assert self.parts() in (whole("old"), whole("new"), whole("next"))

    def check_nothing_is_lost(self):
        self.check_markers()
        files = self.root.rglob("*part-*")
        kept = {(re.search(r"part-\d+", file.name)[0], file.read_text()) for file in files}
        can_finish = len(self.disks) == 1 and kept >= {*whole("new")}
        assert kept >= {*whole("old")} or self.parts() == whole("new") or can_finish

    def parts(self):
        return parts(self.root, self.disks)

    def check_complete(self, label):
        assert self.parts() == whole(label)
        holders = {disk for disk in self.disks if parts(self.root, [disk])}
        assert holders == sealed(self.root, self.disks)

    def check_a_later_run_clears_up(self):
        if not staging(self.root):
            return
        finish(Job(self.root, self.layout, "next").run(LATER))
        self.check_complete("next")
        assert not staging(self.root)


def scenes(root, layout):
    """One for each moment at which the fault can strike."""
    for n in count():
        yield (scene := Scene(root / str(n), layout, n))
        if not scene.struck:
            assert n > 3
            return


def test_a_server_that_no_longer_reduces_loses_its_part_and_marker(tmp_path):
    finish(Job(tmp_path, LAYOUTS["private"], "old").run(EARLIER))
    (tmp_path / "z/notes").touch()
    finish(Job(tmp_path, LAYOUTS["private"], "new").run(LATER))
    assert parts(tmp_path, "xyz") == whole("new")
    assert sealed(tmp_path, "xyz") == {"x", "y"}
    assert [path.name for path in (tmp_path / "z").iterdir()] == ["notes"]


def test_an_idle_server_gains_no_folder_and_is_refused_only_for_an_old_output(tmp_path):
    finish(Job(tmp_path, LAYOUTS["private"], "new", overwrite=False).run(LATER))
    assert not (tmp_path / "z").exists()
    job = Job(tmp_path, {"a": "v", "b": "w", "c": "x"}, "next", overwrite=False)
    with pytest.raises(InputError, match="x is not empty"):
        finish(job.write(LATER))


def test_ctrl_c_leaves_the_old_output_or_the_new(tmp_path, layout):
    async def interrupted(scene):
        scene.fault = asyncio.current_task().cancel
        with suppress(asyncio.CancelledError):
            await scene.job.commit()

    for scene in scenes(tmp_path, layout):
        scene.job.before_call = scene.tick
        finish(interrupted(scene))
        scene.job.close()
        scene.check_complete(scene.parts()[0][1])
        assert not staging(scene.root)


def test_a_killed_client(tmp_path, layout):
    for scene in scenes(tmp_path, layout):
        scene.job.before_call = scene.tick
        with suppress(Killed):
            finish(scene.job.commit())
        with before_each_change(scene.check_markers):
            scene.job.close(everyones=False)
        scene.check_nothing_is_lost()
        if len(scene.disks) == 1:
            scene.check_complete(scene.parts()[0][1])
            assert not staging(scene.root)
        scene.check_a_later_run_clears_up()


def test_everything_killed(tmp_path, layout):
    for scene in scenes(tmp_path, layout):
        with suppress(Killed), before_each_change(scene.tick):
            finish(scene.job.commit())
            scene.job.close()
        for server in layout:
            scene.job.kill(server)
        scene.check_nothing_is_lost()
        with before_each_change(scene.check_markers):
            for folder in Job(scene.root, layout, "next").folders.values():
                folder.check()
        scene.check_nothing_is_lost()
        if len(scene.disks) == 1:
            scene.check_complete(scene.parts()[0][1])
        scene.check_a_later_run_clears_up()


def recover(scene, lost, functions):
    """Another server writes the lost one's parts, and the job commits again."""
    job = scene.job
    scene.disks = {scene.layout[server] for server in job.folders}  # a lost disk is out of reach
    finish(job.write({"b" if lost == "a" else "a": functions}))
    finish(job.commit())
    scene.check_complete("new")


@pytest.mark.parametrize("layout", LAYOUTS, indirect=True)
def test_a_worker_killed_and_replaced(tmp_path, layout):
    for scene in scenes(tmp_path, layout):
        try:
            with before_each_change(scene.tick):
                finish(scene.job.commit())
        except Killed:
            lost = scene.job.acting
            recover(scene, lost, scene.job.kill(lost))
        scene.job.close()
        scene.check_complete("new")
        assert not [path for path in staging(scene.root) if path.parent.name in scene.disks]


@pytest.mark.parametrize("name", ["shared", "mixed", "bucket"])
def test_a_frozen_worker_changes_nothing_when_it_wakes(tmp_path, name):
    def freeze(scene):
        job, lost = scene.job, scene.job.acting
        frozen = job.folders.pop(lost)
        recover(scene, lost, [function for function, _ in job.written.pop(lost, ())])
        job.folders[lost] = frozen
        job.before_call = scene.die  # the client has left the first commit
        job.acting = lost

    unmarked = 0
    for scene in scenes(tmp_path, LAYOUTS[name]):
        scene.fault = lambda scene=scene: freeze(scene)
        with suppress(Killed, OutputError), before_each_change(scene.tick):
            finish(scene.job.commit())
        scene.job.folders.pop(scene.job.acting).close(everyones=False)
        assert scene.parts() == whole("new")
        scene.job.close()
        if sealed(scene.root, scene.disks):
            scene.check_complete("new")
        else:
            unmarked += 1
    assert unmarked == (1 if name == "bucket" else 0)  # frozen as it deleted the old marker


def test_a_job_that_meets_an_error_has_replaced_the_output_only_if_it_succeeds(tmp_path, layout):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    for scene in scenes(tmp_path, layout):
        scene.fault = fail
        outcome = "old"
        with suppress(OutputError, InputError), before_each_change(scene.tick):
            finish(scene.job.commit())
            outcome = "new"
        scene.job.close()
        scene.check_complete(outcome)


def test_a_job_that_was_taken_for_dead_spoils_no_later_output(tmp_path):
    def overtake(scene):
        for lock in scene.root.glob("bucket/*.lock"):
            lock.write_text("0")
        finish(Job(scene.root, scene.layout, "next").run(EARLIER))

    later = [(f"part-{f:05}", "next") for f in range(3)]
    unmarked = 0
    for scene in scenes(tmp_path, LAYOUTS["bucket"]):
        scene.check_markers = lambda: None
        scene.fault = lambda scene=scene: overtake(scene)
        with suppress(OutputError), before_each_change(scene.tick):
            finish(scene.job.commit())
        scene.job.close()
        if not sealed(scene.root, scene.disks):
            unmarked += 1
        elif scene.struck:
            assert scene.parts() == later
    assert unmarked == 2  # when it froze just before it deleted the old marker, or the third part


def test_another_job_commits_at_any_moment(tmp_path, layout, monkeypatch):
    monkeypatch.setattr(commit, "CLAIM_WAIT", -1)

    def overlap(scene):
        with suppress(OutputError):
            finish(Job(scene.root, layout, "next").run({"a": [0], "b": [], "c": [1]}))

    for scene in scenes(tmp_path, layout):
        scene.fault = lambda scene=scene: overlap(scene)
        with suppress(OutputError), before_each_change(scene.tick):
            finish(scene.job.commit())
        scene.job.close()
        assert scene.parts() != whole("old")
        scene.check_complete(scene.parts()[0][1])
        assert not staging(scene.root)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS, indirect=True)
def test_two_jobs_that_commit_at_once_take_turns(tmp_path, layout, overwrite):
    jobs = [Job(tmp_path, layout, label) for label in ("new", "next")]

    async def ending(job):
        try:
            await job.commit()
        finally:
            job.close()

    async def both():
        await jobs[0].write(LATER)
        await jobs[1].write({"a": [0], "b": [], "c": [1]})
        for folder in (folder for job in jobs for folder in job.folders.values()):
            folder.overwrite = overwrite
        return await asyncio.gather(*map(ending, jobs), return_exceptions=True)

    errors = [type(error) for error in finish(both()) if error]
    assert errors == ([] if overwrite else [InputError])
    assert parts(tmp_path, layout.values()) in (whole("new"), whole("next"))
    assert not staging(tmp_path)


def test_live_staging_is_refused_and_dead_staging_is_cleared(tmp_path):
    first = Job(tmp_path, LAYOUTS["shared"], "old")
    finish(first.write(EARLIER))
    with pytest.raises(InputError, match="belongs to a job that has not ended"):
        finish(Job(tmp_path, LAYOUTS["shared"], "new", overwrite=False).run(LATER))
    for server in EARLIER:
        first.kill(server)
    finish(Job(tmp_path, LAYOUTS["shared"], "new", overwrite=False).run(LATER))
    assert not staging(tmp_path)


def test_the_last_to_clear_up_removes_a_folder_that_the_job_made(tmp_path):
    job = Job(tmp_path, LAYOUTS["shared"], "new")
    finish(job.write(LATER))
    in_the_way = tmp_path / "x" / "what-b-is-still-removing"
    in_the_way.touch()
    job.folders["a"].close()
    in_the_way.unlink()
    job.folders["b"].close()
    assert not (tmp_path / "x").exists()


def test_servers_get_the_same_name_exactly_when_they_share_the_folder(tmp_path):
    (tmp_path / "x").mkdir()
    (tmp_path / "link").symlink_to("x")
    job = Job(tmp_path, {"a": "x", "b": "y", "c": "link"}, "new")
    first = {server: job.folders[server].open().disk for server in "ab"}
    names = {server: job.folders[server].open().disk for server in "abc"}
    assert first["a"] == names["a"] == names["c"] != names["b"] == first["b"]


def test_sections_are_joined_in_order_and_a_part_may_lie_on_several_disks(tmp_path):
    job = Job(tmp_path, LAYOUTS["mixed"], "new")
    for server, section in [("a", 10), ("c", 2), ("a", 0), ("b", 0), ("c", 0)]:
        job.folders[server].open()
        with job.folders[server].part(0, section) as file:
            file.write(f"{section} ".encode())
        job.written.setdefault(server, []).append(output.PartSection(0, section))
    with suppress(ZeroDivisionError), job.folders["c"].part(0, 2) as file:
        file.write(b"half written" * 10_000 + 1 // 0)
    finish(job.commit())
    assert parts(tmp_path, "xy") == [("part-00000", "0 "), ("part-00000", "0 2 10 ")]
