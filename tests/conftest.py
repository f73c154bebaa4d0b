"""One real cluster, which most tests share. Every test must leave it as it found it."""

import gc
import os
import signal
import time

import pytest
from distributed import Client

from executor.lab.cluster import dask_cluster

WORKERS = 5


def pytest_collection_finish():
    """Many tests collect garbage, and need not search all that the suite has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def cluster():
    with dask_cluster(WORKERS, worker_options=["--no-nanny"]) as started:
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster.address, set_as_default=False) as connected:
        eventually(lambda: len(connected.nthreads()) == len(running(cluster)))
        cluster.start_workers([n for n in range(1, WORKERS + 1) if n not in running(cluster)])
        yield connected
        for number in running(cluster):
            cluster.signal(number, signal.SIGCONT)
        eventually(lambda: len(connected.nthreads()) == len(running(cluster)))
        eventually(lambda: not leftovers(connected), lambda: leftovers(connected))


def running(cluster):
    return [n for n, process in cluster.processes.items() if n and process.poll() is None]


def eventually(condition, describe=lambda: "", seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, describe()
        time.sleep(0.02)


def leftovers(client):
    """Our tasks, plugins, handlers, clients, threads, stored values and datagram sockets."""

    def on_worker(dask_worker):
        import sys
        import threading

        import psutil

        threads = [thread.name for thread in threading.enumerate()]
        # Dask tries for 30 s to reach a dead worker, and until then lists what it was fetching.
        tasks = [key for key, task in dask_worker.state.tasks.items() if task.previous != "flight"]
        names = [*dask_worker.plugins, *dask_worker.handlers, *tasks, *threads]
        sockets = psutil.Process(os.getpid()).net_connections("udp")
        store = sys.modules.get("executor.exchange.store")
        shuffle_stores = (
            [own for one in store._stores.values() for own in one.shuffle_stores] if store else []
        )
        ours = [name for name in map(str, names) if "coded-" in name]
        return ours + list(map(str, [*sockets, *shuffle_stores]))

    def on_scheduler(dask_scheduler):
        names = [*dask_scheduler.plugins, *dask_scheduler.clients, *dask_scheduler.handlers]
        return [*map(str, dask_scheduler.tasks), *(name for name in names if "coded-" in name)]

    on_workers = [name for names in client.run(on_worker).values() for name in names]
    return client.run_on_scheduler(on_scheduler) + on_workers
