"""What a plan asks of each server, which is all that `costs` needs to know of it.

`usage_of` counts it in a plan. Most candidates are never built, and estimate theirs instead.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from design.errors import InputError
from design.plan import Plan
from design.planner.bitsets import ServerSet, members, set_of
from design.recovery import crews

#: An entry for each server.
Floats = NDArray[np.float64]


class Route(NamedTuple):
    """Who sends a message, and to whom."""

    sender: int
    receivers: ServerSet


class RouteCounts(NamedTuple):
    """How a plan's messages are spread over senders and receivers."""

    #: Distinct pairs of a sender and one of its receivers.
    pairs: float
    #: Distinct sets of receivers.
    groups: float
    #: Distinct routes. The messages of one route travel together, as a bundle.
    bundles: float
    #: The size of all messages, as a share of all values.
    load: float


@dataclass(frozen=True)
class Usage:
    """Each server's work, and the counts that the overheads follow."""

    # Shares of the input, and of the functions.
    mapped: Floats
    reduced: Floats
    # On the wire, as shares of all values.
    sent: Floats
    received: Floats
    functions: int
    batches: float
    terms: float
    #: How often terms are XORed: each once by its sender, and once by each receiver.
    uses: float
    routes: RouteCounts
    #: What the reducers would send in each server's place, as its backup if it falls behind.
    #: It is 0 but for slow servers whose batches the reducers map too.
    backup: Floats | None = None

    @property
    def servers(self) -> int:
        return int(np.count_nonzero(self.mapped + self.reduced))

    @property
    def reducers(self) -> int:
        return int(np.count_nonzero(self.reduced))


def usage_of(plan: Plan, names: Sequence[str], transport: str) -> Usage:
    """Count it in a plan. `names` are the cluster's servers, which must include the plan's."""
    number = {name: k for k, name in enumerate(names)}
    shares = [float(batch.share) for batch in plan.batches]
    mapped = np.zeros(len(names))
    reduced = np.zeros(len(names))
    for server in plan.servers:
        if server.name not in number:
            raise InputError(f"the cluster has no server named {server.name!r}")
        mapped[number[server.name]] = sum(shares[batch] for batch in plan.mapped[server.name])
        reduced[number[server.name]] = len(server.reduces) / plan.functions
    terms = 0
    uses = 0
    for message in plan.messages:
        terms += len(message.terms)
        uses += len(message.terms) * (1 + len(message.receivers))
    sends = _sizes_by_route(plan, shares, number)
    sent, received = traffic(sends, len(names), transport)
    optional = {number[name] for name in chain(*crews(plan))}
    backup = np.zeros(len(names))
    for route, size in sends.items():
        if route.sender in optional:
            _, times = next(senders_of(route, transport))
            ratio = backup_ratio(route.receivers.bit_count(), transport)
            backup[route.sender] += size * times * ratio
    return Usage(
        mapped=mapped,
        reduced=reduced,
        sent=sent,
        received=received,
        functions=plan.functions,
        batches=len(plan.batches),
        terms=terms,
        uses=uses,
        routes=count_routes(sends),
        backup=backup if backup.any() else None,
    )


def _sizes_by_route(
    plan: Plan, shares: Sequence[float], number: Mapping[str, int]
) -> dict[Route, float]:
    # Messages are many and routes few, so names become numbers only after the adding up.
    by_names: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
    for message in plan.messages:
        longest = max([shares[term.batch] * (term.span / term.parts) for term in message.terms])
        by_names[message.sender, message.receivers] += longest / plan.functions
    sizes: dict[Route, float] = defaultdict(float)
    for (sender, receivers), size in by_names.items():
        sizes[Route(number[sender], set_of([number[name] for name in receivers]))] += size
    return sizes


def traffic(sends: Mapping[Route, float], K: int, transport: str) -> tuple[Floats, Floats]:
    """What each server sends and receives, for messages of these sizes."""
    sent = [0.0] * K
    received = [0.0] * K
    for route, size in sends.items():
        for k, times in senders_of(route, transport):
            sent[k] += size * times
        for k in members(route.receivers):
            received[k] += size
    return np.array(sent), np.array(received)


def senders_of(route: Route, transport: str) -> Iterator[tuple[int, float]]:
    """Who puts a message on the wire, and how many times. Each receiver takes it off once."""
    receivers = members(route.receivers)
    if transport == "unicast":
        yield route.sender, len(receivers)
    else:
        yield route.sender, 1
    if transport == "relay":
        for k in receivers:
            yield k, 1 - 1 / len(receivers)


def count_routes(sends: Mapping[Route, float]) -> RouteCounts:
    reached: dict[int, int] = defaultdict(int)
    groups = set()
    for route in sends:
        reached[route.sender] |= route.receivers
        groups.add(route.receivers)
    pairs = sum(map(int.bit_count, reached.values()))
    return RouteCounts(pairs, len(groups), bundles=len(sends), load=sum(sends.values()))


def backup_ratio(terms: int, transport: str) -> float:
    """How many times as much the reducers send, as the backup for an XOR of that many terms.

    They cut each term in terms − 1 parts, and each multicasts one XOR of parts. Without
    multicast, each term crosses the senders' links once whoever sends it.
    """
    if transport == "multicast" and terms > 1:
        return terms / (terms - 1)
    return 1
