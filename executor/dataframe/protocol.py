"""What passes between the client, the scheduler and the workers for a DataFrame's shuffle."""

import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dask.typing import Key

from design import Plan
from executor.errors import RunFailed

#: Dask never moves a task of this name to an idle worker, which would cost more than the task.
TRANSFER = "split-shuffle"
BARRIER = "coded-barrier"


@dataclass(frozen=True, eq=False)
class Routing:
    """Which output partition each row of an input goes to, and what it takes along."""

    #: The columns that travel.
    meta: Any
    outputs: int
    #: The column in which Dask has put each row's output partition, or else the keys to hash.
    column: Hashable | None = None
    keys: tuple[Hashable, ...] = ()
    keep_index: bool = True
    #: Whether the keys are hashed as Dask would, and not so that any equal keys meet.
    as_dask: bool = False


class Recipe(NamedTuple):
    """How one worker computes one input partition."""

    #: A pickled graph, and its last key.
    tasks: bytes
    #: The keys of the small tables that it takes from the cluster.
    broadcast: tuple[Key, ...]
    #: The bytes of the data that the graph itself holds, as with `from_pandas`.
    embedded: int


class StepFailed(RunFailed):
    """A step of the user's query raised an error on a mapper. It comes as text, and pickled."""

    def __str__(self) -> str:
        return str(self.args[0])

    def original(self) -> Exception:
        try:
            error: Exception = pickle.loads(self.args[1])
        except Exception:
            return self
        error.add_note(str(self))
        return error


class Layout(NamedTuple):
    """The result of a start task: the run, and the worker that has each output partition."""

    run: str
    workers: tuple[str, ...]


class Reduced(NamedTuple):
    """What a reducer has put in its inbox."""

    worker: str
    outputs: frozenset[int]
    #: For each input partition, the digests that its mappers gave it. Two mean a disagreement.
    digests: Mapping[str, set[int]]


class Sent(NamedTuple):
    """The result of a transfer task."""

    run: str
    worker: str
    value_bytes: int
    wire_bytes: int
    #: By the scheduler's clock.
    began: float
    ended: float


class Caller(NamedTuple):
    """Whom a task asks: the client's topic of events, and the call that made the graph."""

    topic: str
    session: str


@dataclass(frozen=True, eq=False)
class Placement:
    """Where `place` has put a frame."""

    #: The key of a task without which the scheduler drops the copies.
    token: str
    plan: Plan
    #: The address of each server's worker.
    workers: Mapping[str, str]
    #: For each partition, its bytes and the keys of its copies.
    sizes: Sequence[int]
    copies: Sequence[tuple[Key, ...]]

    def __dask_tokenize__(self) -> str:
        return self.token
