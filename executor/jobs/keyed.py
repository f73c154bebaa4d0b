"""What lets a job whose results come in order of their keys be cut in sections."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from executor.jobs.base import Block, BlockJob

STEPS = 60  # in which each function's keys are cut


class KeyedJob(BlockJob):
    """It takes no sample beforehand. One is taken only when a lost function is shared out."""

    #: For each function, the keys that cut its range in even steps.
    _cuts: Mapping[int, Sequence[Any]] = {}

    @abstractmethod
    def _keys(self, value: memoryview) -> list[Any]:
        """The value's keys, in a form that sorts as the results do."""

    @abstractmethod
    def _between(self, value: memoryview, low: Any, high: Any) -> bytes:
        """The value of just the keys from `low` up to `high`. None is no bound."""

    def sample(self, block: Block) -> dict[int, list[Any]]:
        return {f: _thinned(self._keys(memoryview(v))) for f, v in self.map(block).items()}

    def prepare(self, samples: Sequence[Any], functions: int) -> BlockJob:
        job = copy(self)
        keys = ([key for sample in samples for key in sample.get(f, ())] for f in range(functions))
        job._cuts = dict(enumerate(map(_thinned, keys)))
        return job

    def _section(self, value: memoryview, function: int, low: float, high: float) -> Any:
        if not (cuts := self._cuts.get(function)):
            return b"" if low else value
        ends = [cuts[round(share * STEPS)] if 0 < share < 1 else None for share in (low, high)]
        return self._between(value, *ends)

    def _has(self, method: str) -> bool:
        """A user's subclass may have other values, or reduce a function's keys together."""
        ours = type(self).__module__.startswith(f"{__package__}.")
        return super()._has(method) and (ours or method != "_section")


def _thinned(keys: list[Any]) -> list[Any]:
    keys.sort()
    return [keys[len(keys) * step // STEPS] for step in range(STEPS)] if keys else []


def is_between(key: Any, low: Any, high: Any) -> bool:
    return bool((low is None or low <= key) and (high is None or key < high))
