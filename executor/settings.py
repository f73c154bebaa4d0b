"""How a run uses the cluster. The defaults suit most."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import TypedDict

from design import InputError, parse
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
    """Any option may be given as text. It is kept as the value that the text means."""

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
        parsed = {
            "transport": _transport(self.transport),
            "fast": _names(self.fast),
            "patience": _number(self.patience, "`patience`"),
            "dead_after": _seconds(self.dead_after, "`dead_after`"),
            "ttl": parse.whole(self.ttl, "ttl", 255, least=0),
            "multicast_groups": _multicast_range(self.multicast_groups),
        }
        if self.rounds is not None:
            parsed["rounds"] = parse.whole(self.rounds, "rounds", MAX_ROUNDS)
        if self.compress is not None:
            parsed["compress"] = yes_or_no(self.compress, "`compress`")
        if self.proof_timeout is not None:
            parsed["proof_timeout"] = _seconds(self.proof_timeout, "`proof_timeout`")
        for option, value in parsed.items():
            object.__setattr__(self, option, value)
        if self.patience < 1:
            raise InputError(f"`patience` must be at least 1; got {self.patience}")
        self.rate()

    def rate(self) -> float | None:
        """The link rate in bytes a second."""
        return None if self.link_rate is None else parse.rate(self.link_rate, "link rate")

    def fast_names(self) -> list[str]:
        return list(self.fast or ())


def yes_or_no(value: object, name: str) -> bool:
    """A switch, which may have come as text from a file or the environment."""
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise InputError(f"{name} must be True or False; got {value!r:.40}")


def _transport(value: object) -> str:
    name = str(value).strip().lower()
    if name not in (*TRANSPORT_NAMES, "_emulated"):  # the experiment's own
        raise InputError(f"`transport` must be one of {', '.join(TRANSPORT_NAMES)}; got {value!r}")
    return name


def _names(value: object) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str) or not isinstance(value, Iterable):  # Dask's names may be numbers
        value = str(value).split(",")
    return tuple(name for given in value if (name := str(given).strip()))


def _number(value: object, name: str) -> float:
    if str(value).strip().lower() in ("inf", "infinity"):
        return math.inf
    return float(parse.literal(value, name).value)


def _seconds(value: object, name: str) -> float:
    seconds = _number(value, name)
    if seconds <= 0:
        raise InputError(f"{name} must be above 0 seconds; got {value}")
    return seconds


def _multicast_range(value: object) -> str:
    with suppress(ValueError):
        if (addresses := IPv4Network(str(value).strip())).is_multicast:
            return str(addresses)
    raise InputError(
        f"`multicast_groups` must be a range of IPv4 multicast addresses, such as "
        f"{Settings.multicast_groups}; got {value!r}"
    )
