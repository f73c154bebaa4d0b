import asyncio

import pytest

from design import InputError
from design.planner import File
from executor import RunFailed
from executor.files.client.automatic import planner_files
from executor.io.inputs import Files
from executor.io.readers import file_reader
from executor.io.storage import FileInfo
from executor.planning import workers
from executor.planning.survey import FileHolders, SurveyReply, gather_file_holders
from executor.planning.workers import WorkerInfo

A, B, C = (WorkerInfo(name, f"tcp://{name}:1") for name in "abc")
PAUSED = WorkerInfo("p", "tcp://p", paused=True)
OWN, MOUNTED = FileInfo(10, "", True), FileInfo(10, "", False)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files([str(tmp_path)], file_reader(None, "utf-8"))


def found(**listing):
    return SurveyReply({}, [listing], [], 0, 1500)


def test_a_network_mount_is_no_copy_but_can_stand_in(files):
    file_holders = FileHolders(files, {A: found(x=MOUNTED, y=MOUNTED), B: found(x=OWN), C: found()})
    assert planner_files(file_holders) == (
        File("x", 10, ("b",)),
        File("y", 10, ("a",), remote=True),
    )
    assert (file_holders.readers(["x"]), file_holders.readers(["x", "y"])) == (["b", "a"], ["a"])


def test_a_file_that_no_worker_holds_is_named(tmp_path):
    (tmp_path / "only-here").write_text("a\n")
    files = Files([str(tmp_path)], file_reader(None, "utf-8"))
    with pytest.raises(InputError, match=r"no worker holds .*only-here: the client finds it"):
        planner_files(FileHolders(files, {A: found(x=OWN)}))


def test_copies_of_different_sizes_are_refused_though_one_would_do(files):
    with pytest.raises(RunFailed, match="x has 10 bytes on worker a, 7 bytes on worker b"):
        planner_files(FileHolders(files, {A: found(x=OWN), B: found(x=FileInfo(7, "", True))}))


def test_a_paused_worker_maps_nothing_and_its_files_are_not_forgotten(files):
    assert planner_files(FileHolders(files, {A: found(x=OWN), PAUSED: found(x=OWN)}))[
        0
    ].holders == ("a",)
    with pytest.raises(RunFailed, match="paused p for lack of memory, and no other worker holds y"):
        planner_files(FileHolders(files, {A: found(x=OWN), PAUSED: found(y=OWN)}))


@pytest.mark.parametrize("seen", [OWN, MOUNTED])
def test_a_silent_worker_is_passed_over_only_if_it_can_have_no_file_of_its_own(
    seen, files, monkeypatch
):
    monkeypatch.setattr(workers, "SLACK", 0.01)

    async def survey(worker):
        await asyncio.sleep(60 if worker == C else 0)
        return found(x=seen)

    finding = gather_file_holders([A, B, C], files, survey, dead_after=0.05)
    if seen is MOUNTED:
        assert asyncio.run(finding).running == [A, B]
    else:
        with pytest.raises(RunFailed, match="no answer from worker c, which may hold input"):
            asyncio.run(finding)


def test_a_silent_worker_on_the_same_host_may_be_in_a_container(tmp_path):
    (tmp_path / "x").write_text("a\n")
    files = Files([str(tmp_path)], file_reader(None, "utf-8"))
    file_holders = FileHolders(files, {A: SurveyReply({}, files.here, [], 0, 1500)})
    assert file_holders.is_on_one_disk([WorkerInfo("near", "tcp://a:2", folder=str(tmp_path))])
    assert not file_holders.is_on_one_disk(
        [WorkerInfo("boxed", "tcp://a:2", folder=f"{tmp_path}/not")]
    )
    assert not file_holders.is_on_one_disk([WorkerInfo("far", "tcp://b:2", folder=str(tmp_path))])
