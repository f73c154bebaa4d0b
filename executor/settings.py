"""How a run uses the cluster. The defaults suit most."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import TypedDict

from design import InputError, exact, units
from executor import transports

MAX_ROUNDS = 1_000_000
TRANSPORT_NAMES = (*transports.names(), "auto")


class Options(TypedDict, total=False):
    """The keywords that `run` and `shuffle` share."""

    transport: str
    fast: str | Sequence[str] | None
    link_rate: str | None
    patience: float
    dead_after: float
    ttl: int
    rounds: int | None
    multicast_groups: str
    compress: bool | None
    proof_timeout: float | None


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
    #: The range from which multicast groups are drawn: by default the organisation-local scope.
    multicast_groups: str = "239.192.0.0/16"
    #: Whether values are compressed before they are coded: by default, if the link is slow.
    compress: bool | None = None
    #: Seconds, or None for the prover's own limit.
    proof_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.transport not in TRANSPORT_NAMES:
            names = ", ".join(TRANSPORT_NAMES)
            raise InputError(f"`transport` must be one of {names}; got {self.transport!r}")
        if not self.patience >= 1:
            raise InputError(f"`patience` must be at least 1; got {self.patience}")
        if not self.dead_after > 0:
            raise InputError(f"`dead_after` must be above 0 seconds; got {self.dead_after}")
        exact.whole(self.ttl, "ttl", 255, least=0)
        if self.rounds is not None:
            exact.whole(self.rounds, "rounds", MAX_ROUNDS)
        if self.proof_timeout is not None and not self.proof_timeout > 0:
            raise InputError(f"`proof_timeout` must be above 0 seconds; got {self.proof_timeout}")
        if not _is_multicast(self.multicast_groups):
            raise InputError(
                f"`multicast_groups` must be a range of IPv4 multicast addresses, such as "
                f"{Settings.multicast_groups}; got {self.multicast_groups!r}"
            )
        self.rate()

    def rate(self) -> float | None:
        """The link rate in bytes a second."""
        return None if self.link_rate is None else units.rate(self.link_rate, "link rate")

    def fast_names(self) -> list[str]:
        names = self.fast.split(",") if isinstance(self.fast, str) else self.fast or ()
        return [name for given in names if (name := str(given).strip())]


def _is_multicast(addresses: str) -> bool:
    try:
        return IPv4Network(addresses).is_multicast
    except ValueError:
        return False
