"""The values that one server holds in a job on files."""

import threading
from collections import defaultdict
from collections.abc import Collection, Mapping

from executor.exchange.protocol import Function, ValueKey
from executor.exchange.store import Shelf, Stored


class Values:
    """Values by round and key.

    Values of the server's own `functions` stay until they are reduced. The others serve coding,
    and are spare once their round is finished.
    """

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.functions: Collection[Function] = ()
        #: Whether to keep spares while there is room, so that a recovery need not map again.
        self.keeps_spares = False
        self._rounds: dict[int, dict[ValueKey, Stored]] = defaultdict(dict)
        self._finished: list[int] = []
        self._lock = threading.RLock()

    def of_round(self, round: int) -> dict[ValueKey, Stored]:
        with self._lock:
            return self._rounds[round]

    def put(self, round: int, values: Mapping[ValueKey, memoryview], copy: bool = True) -> None:
        """Own values are copied, since a view would keep its whole block or message alive."""
        with self._lock:
            held = self._rounds[round]
            for key, data in values.items():
                if key in held:
                    continue
                if self._is_own(key):
                    held[key] = self.shelf.keep(data, "lasting", copy)
                else:
                    self._make_room(len(data))
                    held[key] = self.shelf.keep(data, "passing")

    def finish(self, round: int) -> None:
        with self._lock:
            if self.keeps_spares:
                self._finished.append(round)
            else:
                self._drop_spares(round)

    def reopen(self, functions: Collection[Function]) -> None:
        """Begin an attempt, in which any round may be needed again, with these own functions."""
        with self._lock:
            gained = set(functions).difference(self.functions)
            # Functions that have moved away stay too: a reduce of them may still be running.
            self.functions = gained.union(self.functions)
            self._finished.clear()
            for held in self._rounds.values():
                for key, value in held.items():
                    if key[1] in gained and value.data is not None:
                        self.shelf.drop(value)
                        held[key] = self.shelf.keep(value[:], "lasting", copy=True)

    def inventory(self) -> dict[int, frozenset[ValueKey]]:
        """By round, the values of the server's own functions."""
        with self._lock:
            return {
                round: frozenset(key for key in held if self._is_own(key))
                for round, held in self._rounds.items()
            }

    def close(self) -> None:
        with self._lock:
            self._rounds.clear()
            self.shelf.close()

    def _is_own(self, key: ValueKey) -> bool:
        _, function = key
        return function in self.functions

    def _make_room(self, size: int) -> None:
        while self._finished and not self.shelf.store.has_room(size, "passing"):
            self._drop_spares(self._finished.pop(0))

    def _drop_spares(self, round: int) -> None:
        kept = {}
        for key, value in self._rounds[round].items():
            if self._is_own(key):
                kept[key] = value
            else:
                self.shelf.drop(value)
        self._rounds[round] = kept
