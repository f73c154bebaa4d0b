"""Check that the mappers of a batch agree. XOR decoding is silently wrong if they do not."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from executor.errors import RunFailed


class Replicas:
    """The first digest seen of every block and value, and who gave it."""

    def __init__(
        self, servers: Sequence[str], batches: int, functions: int, name: Callable[[str], str]
    ) -> None:
        #: The bytes of all intermediate values, each counted once.
        self.value_bytes = 0
        self._servers, self._name = list(servers), name
        self._shape = batches, functions + 1
        self._rounds: dict[int, tuple[NDArray[np.uint64], NDArray[np.int32]]] = {}

    def compare(self, server: str, round: int, facts: NDArray[np.uint64]) -> None:
        """Take rows of (batch, function, length, digest); function N is the block itself."""
        if round not in self._rounds:
            self._rounds[round] = np.zeros(self._shape, np.uint64), np.full(self._shape, -1, "i4")
        digests, witnesses = self._rounds[round]
        batch, function, length, digest = facts.T
        new = witnesses[batch, function] < 0
        digests[batch[new], function[new]] = digest[new]
        witnesses[batch[new], function[new]] = self._servers.index(server)
        self.value_bytes += int(length[new].sum())
        differing = np.flatnonzero(digests[batch, function] != digest)
        if len(differing):
            row = differing[np.argmax(function[differing])]  # the block, if it differs too
            other = self._servers[witnesses[batch[row], function[row]]]
            cause = (
                "their copies of its input differ"
                if function[row] == self._shape[1] - 1
                else "the same input gave different values, so the mapper is not deterministic"
            )
            who = f"{self._name(other)} and {self._name(server)}"
            raise RunFailed(f"replicas of batch {batch[row]} disagree on {who}: {cause}")
