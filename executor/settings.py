"""How a run uses the cluster. The defaults suit most."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from design import InputError, exact, units
from executor.client.sizing import MAX_ROUNDS

TRANSPORT_NAMES = ("unicast", "multicast", "relay")


class Options(TypedDict, total=False):
    """The keywords that `run` and `shuffle` share."""

    transport: str
    fast: str | Sequence[str] | None
    link_rate: str | None
    patience: float
    dead_after: float
    ttl: int
    rounds: int | None


@dataclass(frozen=True)
class Settings:
    transport: str = "unicast"
    #: The workers to use as the fast servers, by name.
    fast: str | Sequence[str] | None = None
    #: What all senders together may send.
    link_rate: str | None = None
    #: A server may be this many times slower than its peers before the job goes on without it.
    patience: float = 3.0
    #: Seconds of silence after which a worker is dead, even if the job cannot go on without it.
    dead_after: float = 45.0
    ttl: int = 1
    rounds: int | None = None

    def __post_init__(self) -> None:
        if self.transport not in TRANSPORT_NAMES:
            names = ", ".join(TRANSPORT_NAMES)
            raise InputError(f"transport must be one of {names}; got {self.transport!r}")
        if not self.patience >= 1:
            raise InputError(f"patience must be at least 1; got {self.patience}")
        if not self.dead_after > 0:
            raise InputError(f"dead-after must be above 0 seconds; got {self.dead_after}")
        exact.whole(self.ttl, "ttl", 255, least=0)
        if self.rounds is not None:
            exact.whole(self.rounds, "rounds", MAX_ROUNDS)
        self.rate()

    def rate(self) -> float | None:
        """The link rate in bytes a second."""
        return None if self.link_rate is None else units.rate(self.link_rate, "link rate")

    def fast_names(self) -> list[str]:
        names = self.fast.split(",") if isinstance(self.fast, str) else self.fast or ()
        return [name for given in names if (name := str(given).strip())]
