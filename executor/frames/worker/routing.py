"""Which output partition each row goes to, and what it takes along."""

import pickle
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd
from distributed.protocol.pickle import dumps

from executor.frames import hook
from executor.frames.worker import codec, hashing

#: How a row's output is found.
#:   column   Dask has put it in the column `on`
#:   shuffle  by the hash of Dask's shuffle, which goes by the meta's dtypes
#:   join     by the hash of Dask's P2P join, which goes by each partition's own
#:   equal    by a hash under which equal keys meet, whatever their dtypes
#:   whole    the partition is its own output, and travels as one pickle
RoutingRule = Literal["column", "shuffle", "join", "equal", "whole"]

PICKLE_ROW = 1 << 16  # bytes of a pickle in each row, so that rounds can cut it


@dataclass(frozen=True, eq=False)
class Routing:
    """Where the rows of one side of a shuffle go."""

    rule: RoutingRule
    #: The columns that travel.
    meta: pd.DataFrame
    outputs: int
    on: Any = None
    on_index: bool = False
    keep_index: bool = True
    #: The only outputs that the query needs, if not all. They are numbered by their order here.
    wanted: Sequence[int] | None = None
    #: Whether each column is widened to hold the meta's dtype too, as Dask's P2P does.
    widen: bool = False

    def route(self, frame: pd.DataFrame, partition: int) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows that travel, and the output of each."""
        if self.rule == "whole":
            frame = _as_rows(dumps(frame))
            return frame, np.full(len(frame), partition)
        if self.rule == "column":
            targets = frame[self.on].to_numpy()
            frame = codec.aligned(frame.drop(columns=self.on), self.meta.columns)
        else:
            frame = codec.aligned(frame, self.meta.columns)
            targets = self._hashed(frame)
        targets = targets.astype(np.min_scalar_type(-self.outputs - 1))
        if self.wanted is None:
            return frame, targets
        numbers = np.full(self.outputs, -1)
        numbers[list(self.wanted)] = range(len(self.wanted))
        targets = numbers[targets]
        return frame[targets >= 0], targets[targets >= 0]

    def finish(self, frame: pd.DataFrame) -> pd.DataFrame:
        """An output partition, from its rows."""
        if self.rule == "whole":
            return pickle.loads(b"".join(frame.iloc[:, 0]))
        return hook.widened(frame, self.meta) if self.widen else frame

    def _hashed(self, frame: pd.DataFrame) -> np.ndarray:
        if self.rule == "equal":
            return hashing.by_value(frame, self.on) % self.outputs
        keys = {name: frame[name] for name in self._quick_keys}
        if keys and all(key.dtype == self._quick_keys[name] for name, key in keys.items()):
            return hashing.as_dask_does(list(keys.values()), self.outputs)
        if self.rule == "join":
            return hook.join_targets(frame, self.on, self.on_index, self.outputs)
        return hook.shuffle_targets(frame, self.on, self.on_index, self.outputs, self.meta)

    @property
    def wanted_outputs(self) -> int:
        return self.outputs if self.wanted is None else len(self.wanted)

    @cached_property
    def least_width(self) -> int:
        """The bytes that a row's numpy columns take in pandas. They may travel in fewer."""
        return sum(dtype.itemsize for dtype in self.meta.dtypes if isinstance(dtype, np.dtype))

    @cached_property
    def _quick_keys(self) -> dict[Hashable, object]:
        """The keys with their dtypes, if they are all columns that we can hash as Dask does."""
        keys = self.on if isinstance(self.on, list) else [self.on]
        dtypes = {name: dtype for name, dtype in self.meta.dtypes.items() if name in keys}
        if self.on_index or not self.meta.columns.is_unique or len(dtypes) < len(keys):
            return {}
        if all(map(hashing.can_hash, dtypes.values())) and hashing.agrees_with_dask():
            return {name: dtypes[name] for name in keys}
        return {}

    @cached_property
    def _pickle(self) -> bytes:
        return bytes(dumps([getattr(self, field.name) for field in fields(self)]))

    def __reduce__(self) -> tuple[object, ...]:
        """Every task has it, and pickling its meta each time would cost more than a small task."""
        return _unpickled, (self._pickle,)

    def __repr__(self) -> str:
        return f"Routing({self.rule}, on={self.on!r}, outputs={self.outputs})"


@lru_cache(maxsize=64)
def _unpickled(pickled: bytes) -> Routing:
    return Routing(*pickle.loads(pickled))


def _as_rows(data: bytes) -> pd.DataFrame:
    rows = [data[start : start + PICKLE_ROW] for start in range(0, len(data), PICKLE_ROW)]
    return pd.DataFrame({"pickle": pd.Series(rows, dtype=object)})
