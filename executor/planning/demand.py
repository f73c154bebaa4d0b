"""On the scheduler: the workers that jobs ask of an adaptive cluster.

Such a cluster keeps asking its scheduler how many workers it should have, and the scheduler goes
by its tasks. A job has none until it is planned, and it is planned for the workers that are there.
"""

from types import MethodType

from distributed import Scheduler, SchedulerPlugin


class Demand(SchedulerPlugin):
    """One job's. It ends with the job, or when the job's client goes."""

    def __init__(self, name: str, client: str, workers: int) -> None:
        self.name = name
        self.workers = workers
        #: Whether an adaptive cluster has been told.
        self.heard = False
        self._client = client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            withdraw(self.name, scheduler)


def place(name: str, client: str, workers: int, dask_scheduler: Scheduler) -> None:
    """Ask for this many workers, and keep those that are there."""
    dask_scheduler.add_plugin(Demand(name, client, max(workers, len(dask_scheduler.workers))))
    dask_scheduler.handlers["adaptive_target"] = MethodType(_target, dask_scheduler)


def is_heard(name: str, dask_scheduler: Scheduler) -> bool:
    return _demands(dask_scheduler)[name].heard


def withdraw(name: str, dask_scheduler: Scheduler) -> None:
    if name in dask_scheduler.plugins:
        dask_scheduler.remove_plugin(name)
    if not _demands(dask_scheduler):
        dask_scheduler.handlers["adaptive_target"] = dask_scheduler.adaptive_target


def _demands(scheduler: Scheduler) -> dict[str, Demand]:
    return {name: item for name, item in scheduler.plugins.items() if isinstance(item, Demand)}


def _target(scheduler: Scheduler, **options: float | None) -> int:
    target = scheduler.adaptive_target(**options)
    for demand in _demands(scheduler).values():
        demand.heard = True
        target = max(target, demand.workers)
    return target
