"""On the scheduler: have an adaptive cluster start the workers that a job needs, and keep them.

Such a cluster asks its scheduler how many workers to have, and the scheduler goes by its tasks. A
job has none until it is planned for the workers that are there, so `workers.scaled_up` leaves
`WantedWorkers`, which raise the answer. This is imported on the scheduler's event loop: keep it
light.
"""

from types import MethodType

from distributed import Scheduler, SchedulerPlugin


class WantedWorkers(SchedulerPlugin):
    """The workers that one job asks for, until it ends or its client goes."""

    def __init__(self, name: str, client: str, workers: int) -> None:
        self.name = name
        self.workers = workers
        #: Whether the scheduler has since been asked how many to have, so the cluster adapts.
        self.heard = False
        self._client = client

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client:
            withdraw(self.name, scheduler)


def want_workers(name: str, client: str, workers: int, dask_scheduler: Scheduler) -> None:
    """Ask for this many workers, and keep those that are there."""
    dask_scheduler.add_plugin(
        WantedWorkers(name, client, max(workers, len(dask_scheduler.workers)))
    )
    dask_scheduler.handlers["adaptive_target"] = MethodType(_target, dask_scheduler)


def is_heard(name: str, dask_scheduler: Scheduler) -> bool:
    return _wanted(dask_scheduler)[name].heard


def withdraw(name: str, dask_scheduler: Scheduler) -> None:
    if name in dask_scheduler.plugins:
        dask_scheduler.remove_plugin(name)
    if not _wanted(dask_scheduler):
        dask_scheduler.handlers["adaptive_target"] = dask_scheduler.adaptive_target


def _wanted(scheduler: Scheduler) -> dict[str, WantedWorkers]:
    return {
        name: item for name, item in scheduler.plugins.items() if isinstance(item, WantedWorkers)
    }


def _target(scheduler: Scheduler, **options: float | None) -> int:
    target = scheduler.adaptive_target(**options)
    for wanted in _wanted(scheduler).values():
        wanted.heard = True
        target = max(target, wanted.workers)
    return target
