"""Replace the shuffles of an optimised query with coded ones, where that is chosen."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import cloudpickle

from executor.dataframe import hook
from executor.dataframe.client.choice import Chooser
from executor.dataframe.client.recipes import Cutter, MappedInput, NotMappable
from executor.dataframe.client.session import Session
from executor.dataframe.client.sites import Disks, Order
from executor.dataframe.expressions import (
    Barrier,
    Outputs,
    ReadWhereHeld,
    Reported,
    Start,
    Transfers,
)
from executor.dataframe.protocol import Routing
from executor.dataframe.worker.numbers import is_number

#: A frame to shuffle, and where its rows go.
Input = tuple[Any, Routing]


def optimised(session: Session, query: Any) -> Any:
    """The query as Dask optimises it, with its shuffles replaced."""
    query, disks = physical(session.chooser, query)
    shuffles = _Shuffles(session, disks)
    # Dask optimises some queries twice, and what was settled the first time stays.
    query = hook.transform(query, shuffles.replace, leave=(Outputs, Reported))
    return finished(query, disks, fuse=shuffles.coded)


def physical(chooser: Chooser, query: Any) -> tuple[Any, Disks]:
    """Dask's optimised query, and which workers have its files."""
    tuned = hook.physical(query)
    disks = chooser.disks({path for step in tuned.walk() for path in _files(step)})
    # Dask joins small files in one partition, though no one worker may have them all.
    return (hook.physical(query, join_files=False) if disks.private else tuned), disks


def finished(query: Any, disks: Disks, fuse: bool) -> Any:
    def read_where_held(step: Any) -> Any:
        files = _files_by_partition(step)
        if not any(disks.private.intersection(some) for some in files):
            return step
        return ReadWhereHeld((step,), [sorted(disks.holders(some)) for some in files])

    if disks.private:
        query = hook.transform(query, read_where_held)
    # Unfused, the next steps could be taken by idle workers, and the rows would travel again.
    return hook.fuse(query) if fuse else query


def _files_by_partition(step: Any) -> list[list[str]]:
    """The files that a step reads from the workers' own file systems."""

    def read(number: int) -> list[str]:
        task = step._task((step._name, number), number)
        return [path for path, remote in hook.files_read(task) if not remote]

    if not isinstance(step, hook.BlockwiseIO) or step.dependencies() or not step.npartitions:
        return []
    return list(map(read, range(step.npartitions))) if read(0) else []


def _files(step: Any) -> Iterator[str]:
    return chain.from_iterable(_files_by_partition(step))


@dataclass
class _Shuffles:
    session: Session
    disks: Disks
    coded: bool = False

    def replace(self, step: Any) -> Any:
        if not isinstance(step, hook.SimpleShuffle | hook.HashJoinP2P):
            return step
        try:
            if step._filtered:
                raise NotMappable("only some of its output partitions are wanted")
            step = self._join(step) if isinstance(step, hook.HashJoinP2P) else self._shuffle(step)
        except NotMappable as why:
            return self._left_to_dask(step, str(why))
        self.coded = True
        return step

    def _shuffle(self, shuffle: Any) -> Any:
        return replacement(self.session, self.disks, [_input(shuffle)], or_dask=True)[0]

    def _join(self, join: Any) -> Any:
        """Both sides go in one job, so that matching partitions end on one worker."""
        sides = [
            _shuffled(join.left, join.shuffle_left_on, join.left_index, join.npartitions),
            _shuffled(join.right, join.shuffle_right_on, join.right_index, join.npartitions),
        ]
        shuffles = [side.frame for side in sides]
        # A join on two sets of columns makes a new index.
        keep_index = not all(
            map(_is_on_columns, (join.left, join.right), (join.left_on, join.right_on))
        )
        inputs = [_input(shuffle, keep_index) for shuffle in shuffles]
        outputs = replacement(self.session, self.disks, inputs, or_dask=True)
        sides = [
            side.substitute(*swap) for side, *swap in zip(sides, shuffles, outputs, strict=True)
        ]
        return hook.BlockwiseMerge(*sides, **join.kwargs)

    def _left_to_dask(self, step: Any, why: str) -> Any:
        if self.session.on_report is None:
            return step
        method = "p2p" if isinstance(step, hook.P2PShuffle | hook.HashJoinP2P) else "tasks"
        return Reported(step, self.session.caller, method, why)


def _shuffled(frame: Any, on: Any, by_index: bool, outputs: int) -> Any:
    """One side of a join, shuffled as Dask does it when the other side needs no shuffle."""
    keys = on if isinstance(on, list) else [on]
    side = hook.RearrangeByColumn(frame, keys, outputs, method="p2p", index_shuffle=by_index)
    return side.lower_completely()


def _is_on_columns(frame: Any, on: Any) -> bool:
    keys = on if isinstance(on, list) else [on]
    return on is not None and all(key in frame.columns for key in keys)


def _input(shuffle: Any, keep_index: bool = True) -> Input:
    if shuffle.ignore_index and not isinstance(shuffle, hook.P2PShuffle):  # P2P keeps it even so
        keep_index = False
    column, outputs = shuffle.partitioning_index, shuffle.npartitions_out
    if keys := _numeric_keys(shuffle):
        routing = Routing(shuffle._meta, outputs, None, keys, keep_index, as_dask=True)
        return shuffle.frame.frame, routing
    return shuffle.frame, Routing(shuffle._meta, outputs, column, keep_index=keep_index)


def _numeric_keys(shuffle: Any) -> tuple[Any, ...]:
    """The columns that Dask hashes for a P2P shuffle, if mappers can do that faster themselves."""
    hashing = shuffle.frame
    if not (isinstance(shuffle, hook.P2PShuffle) and type(hashing) is hook.AssignPartitioningIndex):
        return ()
    keys, meta = hashing.partitioning_index, hashing.frame._meta
    if hashing.index_shuffle or not isinstance(keys, list) or meta.ndim == 1:
        return ()
    is_plain = meta.columns.is_unique and meta.columns.equals(shuffle._meta.columns)
    numbers = {name for name, dtype in meta.dtypes.items() if is_number(dtype)}
    return tuple(keys) if is_plain and numbers.issuperset(keys) else ()


def replacement(
    session: Session, disks: Disks, inputs: Sequence[Input], or_dask: bool
) -> list[Any]:
    """Each input, shuffled. With `or_dask`, raises NotMappable if Dask's shuffle is as good."""
    cutters, whys = {}, []
    for number, (frame, _) in enumerate(inputs):
        try:
            cutters[number] = Cutter(frame)
        except NotMappable as why:
            whys.append(str(why))
    mapped = {n: MappedInput(inputs[n][1], cutter.partitions()) for n, cutter in cutters.items()}
    order = Order(mapped, inputs[0][1].outputs)
    if mapped and (objection := session.chooser.objection(order, disks)):
        order, cutters = Order({}, order.outputs), {}
        whys.append(objection)
    if or_dask and not order.inputs:
        raise NotMappable(whys[0])
    token = secrets.token_hex(16)
    start = _start(session, token, order, [*cutters.values()])
    transfers = [
        Transfers(f"{token}-{number}", frame, start, routing, number)
        for number, (frame, routing) in enumerate(inputs)
        if number not in cutters
    ]
    caller = session.caller if session.on_report else None
    barrier = Barrier(token, caller, whys[0], start, *transfers) if transfers else None
    return [
        Outputs(start, barrier, routing.meta, number, routing.outputs)
        for number, (_, routing) in enumerate(inputs)
    ]


def _start(session: Session, token: str, order: Order, cutters: Sequence[Cutter]) -> Start:
    tables = {name: table for cutter in cutters for name, table in cutter.tables.items()}
    held = [token for cutter in cutters for token in cutter.held]
    return Start(token, session.caller, cloudpickle.dumps(order), [*tables], held, *tables.values())
