"""The steps that replace Dask's shuffles in an optimised query.

The client makes them, and the scheduler turns them into tasks. Their names are new for each
caller, since they report to one.
"""

from functools import cached_property, partial
from typing import Any

from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.typing import Key

from executor.dataframe import hook
from executor.dataframe.protocol import BARRIER, TRANSFER
from executor.dataframe.worker import tasks


class _Step(hook.Expr):
    """A step whose result is not a frame."""

    prefix = ""

    @cached_property
    def _name(self) -> str:
        return f"{self.prefix}-{self.deterministic_token}"

    def __dask_tokenize__(self) -> str:
        return str(tokenize(self.token, [dep._name for dep in self.dependencies()]))

    def __str__(self) -> str:
        return self.prefix

    def _operands_for_repr(self) -> list[str]:
        return []

    @property
    def _meta(self) -> int:
        return 0

    def _divisions(self) -> tuple[None, ...]:
        return None, None


class Start(_Step):
    """Further operands are the small tables. `held` are futures that must last until it has run."""

    _parameters = ["token", "caller", "order", "table_names", "held"]  # noqa: RUF012
    prefix = "coded-shuffle"

    def _task(self, name: Key, index: int) -> Task:
        # Dask may rename the tables when it optimises again; the recipes know the first names.
        tables = list(zip(self.table_names, self.dependencies(), strict=True))
        keys = [(known, n) for known, table in tables for n in range(table.npartitions)]
        needs = [TaskRef(key) for _, table in tables for key in table.__dask_keys__()]
        needs += [TaskRef(future.key) for future in self.held]
        return Task(name, tasks.start, self.caller, self.order, keys, *needs)


class Transfers(_Step):
    _parameters = ["token", "frame", "start", "routing", "input"]  # noqa: RUF012
    prefix = TRANSFER

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.frame.npartitions + 1)

    def _task(self, name: Key, index: int) -> Task:
        needs = TaskRef((self.frame._name, index)), TaskRef((self.start._name, 0))
        return Task(name, tasks.transfer, *needs, self.routing, self.input, index)


class Barrier(_Step):
    """Further operands are the transfers."""

    _parameters = ["token", "caller", "why", "start"]  # noqa: RUF012
    prefix = BARRIER

    def _task(self, name: Key, index: int) -> Task:
        needs = [TaskRef(key) for step in self.dependencies() for key in step.__dask_keys__()]
        return Task(name, tasks.barrier, self.caller, self.why, *needs)


class Outputs(hook.PartitionsFiltered, hook.BlockwiseIO):
    """Blockwise, so that Dask fuses the next steps to it and they run where the rows are."""

    _parameters = ["start", "barrier", "meta", "input", "outputs", "_partitions"]  # noqa: RUF012
    _defaults = {"_partitions": None}  # noqa: RUF012

    @cached_property
    def _name(self) -> str:
        return f"codedoutput-{self.deterministic_token}"

    @property
    def _meta(self) -> Any:
        return self.meta

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.outputs + 1)

    def _broadcast_dep(self, dep: Any) -> bool:
        return True

    def _filtered_task(self, name: Key, index: int) -> Task:
        start, *barrier = (TaskRef((step._name, 0)) for step in self.dependencies())
        return Task(name, tasks.output, start, self.meta, self.input, index, *barrier)


class Reported(hook.Expr):
    """One of Dask's own shuffles, whose outputs wait until the client has reported it."""

    _parameters = ["shuffle", "caller", "method", "why"]  # noqa: RUF012

    @cached_property
    def _name(self) -> str:
        return f"{self.shuffle._funcname}-{self.deterministic_token}"

    @property
    def _meta(self) -> Any:
        return self.shuffle._meta

    def _divisions(self) -> Any:
        return self.shuffle.divisions

    def _layer(self) -> dict[Key, Any]:
        """The shuffle's own output tasks are left unused, and Dask culls them."""
        layer = self.shuffle._layer()
        barriers = [key for key in layer if str(key).startswith(hook.P2P_BARRIER)]
        report = f"coded-report-{self.deterministic_token}"
        facts = self.method, self.why, barriers
        graph: dict[Key, Any] = {
            report: Task(
                report, tasks.tell, self.caller, "left to Dask", facts, *map(TaskRef, barriers)
            )
        }
        for key, own in zip(self.__dask_keys__(), self.shuffle.__dask_keys__(), strict=True):
            graph[key] = Task(
                key,
                tasks.first,
                layer.get(own, TaskRef(own)) if barriers else TaskRef(own),
                TaskRef(report),
            )
        return graph


class ReadWhereHeld(hook.Expr):
    """A reader of files that only some workers have. It is in a tuple, out of Dask's sight."""

    _parameters = ["reader", "holders"]  # noqa: RUF012

    @cached_property
    def _name(self) -> str:
        return f"{self.reader[0]._funcname}-{self.deterministic_token}"

    @property
    def _meta(self) -> Any:
        return self.reader[0]._meta

    def _divisions(self) -> Any:
        return self.reader[0].divisions

    def plain_task(self, name: Key, index: int) -> Any:
        return self.reader[0]._task(name, index)

    def _task(self, name: Key, index: int) -> Task:
        return Task(name, tasks.run_at, self.holders[index], partial(self.plain_task(name, index)))


class Placed(hook.FromGraph):
    """A persisted frame whose partitions have further copies on the cluster."""

    _parameters = [*hook.FromGraph._parameters, "placement"]  # noqa: RUF012
