"""Options as they come from files and the environment, and local clusters in two threads."""

import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import dask.config
import pytest

import executor
from design import InputError
from executor import connect
from executor.settings import Settings


@pytest.mark.parametrize(
    ("option", "given", "kept"),
    [
        ("transport", " Relay", "relay"),
        ("fast", "w1, w2,", ("w1", "w2")),
        ("fast", iter([0, 1]), ("0", "1")),
        ("fast", 0, ("0",)),
        ("patience", "2,5", 2.5),
        ("patience", "inf", math.inf),
        ("dead_after", "10", 10.0),
        ("ttl", "3", 3),
        ("rounds", "4", 4),
        ("rounds", 4.0, 4),
        ("multicast_groups", " 239.1.2.3 ", "239.1.2.3/32"),
        ("compress", "no", False),
        ("compress", "False", False),
        ("compress", 1, True),
        ("proof_timeout", "0.5", 0.5),
    ],
)
def test_an_option_is_kept_as_what_it_means(option, given, kept):
    settings = Settings(**{option: given})
    assert repr(getattr(settings, option)) == repr(kept)
    assert replace(settings) == settings


@pytest.mark.parametrize(
    "options",
    [{"compress": "maybe"}, {"patience": math.nan}, {"patience": None}, {"dead_after": "soon"}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Settings(**options)


def test_overwrite_no_means_no(text, out):
    out.mkdir()
    (out / "part-00000").touch()
    with pytest.raises(InputError, match="is not empty"):
        executor.run("wordcount", text, out, overwrite="no")


def test_two_threads_that_start_clusters_leave_the_process_as_it_was(monkeypatch):
    script = sys.modules["__main__"]
    own_class = type("Own", (), {"__module__": "__main__"})
    monkeypatch.setattr(script, "Own", own_class, raising=False)
    method = dask.config.get("distributed.worker.multiprocessing-method")
    turns = [(Event(), Event()), (Event(), Event())]
    waiting = iter(turns)

    def slow_start(*args, **kwargs):
        entered, may_leave = next(waiting)
        entered.set()
        may_leave.wait(10)
        raise OSError

    def start():
        with pytest.raises(OSError), connect.local_client(["w1"]):  # noqa: PT011
            pass

    monkeypatch.setattr(connect, "SpecCluster", slow_start)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(start)
        turns[0][0].wait(10)
        second = pool.submit(start)
        turns[1][0].wait(0.2)
        assert pickle.loads(pickle.dumps(own_class)) is own_class
        for (_, may_leave), starting in zip(turns, (first, second), strict=True):
            may_leave.set()
            starting.result()
    assert sys.modules["__main__"] is script
    assert dask.config.get("distributed.worker.multiprocessing-method") == method
