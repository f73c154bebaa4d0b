"""How long a job takes, from what it asks of each server.

    start | map, send and schedule, overlapped round by round | reduce

The slowest of the three overlapped parts sets the pace, and the others add one round's worth.
Nobody waits for a slow server whose batches the reducers have too: see `Model._as_run`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import ceil, inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from design import display
from design.errors import InputError
from design.plan import Plan
from design.planner.cluster import Cluster
from design.planner.linear import Programme
from design.planner.programme import Address
from design.planner.rounds import Extent, rounds_to_fit
from design.planner.sets import members, set_of
from design.planner.workload import Workload
from design.recovery import crews

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
#: A sum in a programme: the coefficient of each column.
WeightedSum = Mapping[Hashable, float]

TRANSPORTS = ("unicast", "multicast", "relay")
PARTS = ("start", "map", "network", "scheduler", "reduce")

# For a cluster that does not say.
DEFAULT_SPEED = 200e6
DEFAULT_RATE = 125e6

#: A programme cannot count rounds, and takes there to be this many.
TYPICAL_ROUNDS = 6
#: Among equally quick plans, a programme prefers the one that does least.
THRIFT = 0.01
#: Fewer rounds need more memory, so they must be this much quicker.
FEWER_ROUNDS = 1.01
HALVINGS = 12


@dataclass(frozen=True)
class Costs:
    """What the executor costs, in seconds of one processor. Most are fitted to its sorts.

    `spilled` and `use` are estimates. The processor is about half as fast as a 2.6 GHz Xeon, and a
    job scales the costs to its workers'.
    """

    start: float = 0.5
    # On the scheduler: for a worker to join the job while the client starts, and for a task.
    join: float = 0.03
    task: float = 0.004
    #: To build, prove and ship one term of a plan.
    term: float = 35e-6
    # On the workers, in each round: for a task, a batch mapped, a term XORed, and a sender and one
    # of its receivers.
    step: float = 10e-3
    block: float = 1.5e-3
    use: float = 5e-6
    pair: float = 5e-3
    # For each byte.
    sent: float = 4e-9
    received: float = 6e-9
    #: To hold it until it is reduced: fresh memory is slow, and a job's trial touches little.
    kept: float = 4e-9
    spilled: float = 3e-9
    #: Bytes on the wire for each byte of a message.
    headers: float = 1.07
    #: How much longer a switch's links take when all are busy at once, and hold each other up.
    contention: float = 1.25
    #: How much of the time a busy worker cannot use the processors that its neighbours leave.
    crowding: float = 0.15

    # How the executor divides its work.
    tasks_a_round: int = 3
    memory_share: float = 0.2
    groups: int = 256

    def scaled(self, factor: float) -> "Costs":
        """On processors that take `factor` times as long as those of the fit."""
        fixed = ["start", "join", "task", "term", "step", "block", "use", "pair"]
        for_each_byte = ["sent", "received", "kept", "spilled"]
        scaled = {name: getattr(self, name) * factor for name in fixed + for_each_byte}
        return replace(self, **scaled)


class Routes(NamedTuple):
    """How a plan's messages are spread over senders and receivers."""

    #: Of a sender and one of its receivers.
    pairs: float
    #: Distinct sets of receivers.
    groups: float
    #: Of a sender and a set of receivers.
    bundles: float
    #: The size of them all, as a share of all values.
    load: float


@dataclass(frozen=True)
class Usage:
    """What a plan asks of each server, and the counts that its overheads follow."""

    # Shares of the input, and of the functions.
    mapped: Floats
    reduced: Floats
    # On the wire, as shares of all values.
    sent: Floats
    received: Floats
    functions: int
    batches: float
    terms: float
    #: Of a term, by its message's sender or by one of its receivers.
    uses: float
    routes: Routes
    #: For each slow server that need not be waited for, what the reducers would send in its place.
    #: It is 0 for the other servers.
    cover: Floats | None = None

    @property
    def servers(self) -> int:
        return int(np.count_nonzero(self.mapped + self.reduced))

    @property
    def reducers(self) -> int:
        return int(np.count_nonzero(self.reduced))


@dataclass(frozen=True)
class Prediction:
    """Seconds for each part, as if it ran alone."""

    start: float
    map: float
    network: float
    scheduler: float
    reduce: float
    rounds: int
    tasks: int
    #: The share of the slow servers' messages that they send in time, if others can send the rest.
    slow_share: float | None = None

    @property
    def seconds(self) -> float:
        *hidden, longest = sorted((self.map, self.network, self.scheduler))
        return self.start + longest + sum(hidden) / self.rounds + self.reduce

    @property
    def waits_for_network(self) -> bool:
        """Whether the processors would have time to reduce while the last values travel."""
        return 2 * self.network > self.map

    @property
    def bound_by(self) -> str:
        return max(PARTS, key=lambda part: getattr(self, part))

    def as_json(self) -> dict[str, object]:
        return {
            "seconds": round(self.seconds, 2),
            "parts": {part: round(getattr(self, part), 2) for part in PARTS},
            "bound_by": self.bound_by,
            "tasks": self.tasks,
            "slow_share": self.slow_share and round(self.slow_share, 3),
        }

    def _repr_html_(self) -> str:
        seconds = [f"{getattr(self, part):,.2f}" for part in (*PARTS, "seconds")]
        table = display.Table(["", *PARTS, "all, overlapped"], [["seconds", *seconds]])
        return display.as_html([[table]])


def cover_ratio(terms: int, transport: str) -> float:
    """What reducers send in place of a slow server's XOR of that many terms, over what it would.

    They cut each term in terms − 1 parts, and each multicasts one XOR of parts. Without
    multicast, each term crosses the senders' links once whoever sends it.
    """
    if transport == "multicast" and terms > 1:
        return terms / (terms - 1)
    return 1


def senders_of(send: Address, transport: str) -> Iterator[tuple[int, float]]:
    """Who puts a message on the wire, and how many times. Each receiver takes it off once."""
    receivers = members(send.receivers)
    if transport == "unicast":
        yield send.sender, len(receivers)
    else:
        yield send.sender, 1
    if transport == "relay":
        for k in receivers:
            yield k, 1 - 1 / len(receivers)


class Model:
    """The costs of one workload on one cluster. Arrays have an entry for each server."""

    def __init__(self, cluster: Cluster, workload: Workload, costs: Costs) -> None:
        self.cluster = cluster
        self.costs = costs
        self.K = len(cluster.servers)
        self.input_bytes = workload.size
        self.value_bytes = workload.size * workload.value_ratio
        self._machine = _machine_numbers(cluster)
        self._cores = _cores(cluster, self._machine)
        #: How many servers share each of this server's processors.
        self._crowd = np.maximum(np.bincount(self._machine) / self._cores, 1)[self._machine]
        alone = np.array([node.speed or DEFAULT_SPEED for node in cluster.servers]) * self._crowd
        # Processor seconds to do all of the job's mapping, and all of its reducing.
        self._mapping = self.input_bytes / (alone * workload.map_ratio)
        self._reducing = self.value_bytes * (1 / (alone * workload.reduce_ratio) + costs.kept)
        memory = np.array([node.memory or inf for node in cluster.servers], float)
        self._store = memory * costs.memory_share
        self._rate = cluster.rate or DEFAULT_RATE
        self.links: Floats = np.array([node.rate or self._rate for node in cluster.servers], float)

    @cached_property
    def capacities(self) -> Floats:
        """In proportion to how much of an all-to-all each server gets through in a second."""
        computing = (self._mapping + self._reducing) * self._crowd
        seconds: Floats = np.maximum(computing, self.value_bytes / self.links)
        return 1 / (seconds + 1e-12)

    @cached_property
    def floor(self) -> float:
        """The seconds that would be left if moving values cost nothing."""
        speeds = 1 / ((self._mapping + self._reducing) * self._crowd + 1e-12)
        return self.costs.start + 1 / float(speeds.sum())

    def predict(self, planned: Usage, transport: str) -> Prediction:
        """In the number of rounds that is quickest."""
        costs = self.costs
        usage, slow_share = self._as_run(planned, transport)
        received = usage.received
        if transport == "multicast":
            received = self._heard(planned)
        work = self._work(usage.mapped, usage.sent, received)
        overhead = self._overhead_a_round(usage)
        spilled = np.maximum(usage.reduced * self.value_bytes - self._store, 0)
        network = self._network(usage.sent, received, usage.servers, transport)
        start = max(costs.start, usage.servers * costs.join) + usage.terms * costs.term
        reduce = self._elapsed(usage.reduced * self._reducing + spilled * costs.spilled)
        options = []
        for rounds in self._rounds(planned):
            tasks = rounds * usage.servers * costs.tasks_a_round
            busy = work + rounds * overhead
            if usage.cover is not None:  # a covered server stops when the others are done
                busy = np.minimum(busy, busy[usage.cover == 0].max())
            prediction = Prediction(
                start=start,
                map=self._elapsed(busy),
                network=network,
                scheduler=tasks * costs.task,
                reduce=reduce,
                rounds=rounds,
                tasks=tasks,
                slow_share=slow_share,
            )
            options.append(prediction)
        enough = FEWER_ROUNDS * min(option.seconds for option in options)
        return next(option for option in options if option.seconds <= enough)

    def _overhead_a_round(self, usage: Usage) -> Floats:
        """Each server's processor seconds in a round, however few bytes the round has."""
        costs = self.costs
        traffic = usage.sent + usage.received
        all_coding = usage.uses * costs.use + usage.routes.pairs * costs.pair
        coding = all_coding * traffic / max(traffic.sum(), 1e-12)
        mapping = usage.mapped * usage.batches * costs.block
        tasks = np.where(usage.mapped + usage.reduced > 0, costs.tasks_a_round * costs.step, 0)
        overhead: Floats = mapping + coding + tasks
        return overhead

    def _as_run(self, usage: Usage, transport: str) -> tuple[Usage, float | None]:
        """The usage if slow servers send only what they are ready for, and the share that it is.

        The longer the shuffle lasts, the more they send, and the less the reducers have left to
        send for them. So it lasts for the one time that is just enough for what is then left.
        """
        if usage.cover is None:
            return usage, None
        cover = usage.cover
        slow = cover > 0
        link = self._link_seconds(transport)
        computing = self._work(usage.mapped, usage.sent, usage.received) * self._crowd
        whole_share = np.maximum(computing, usage.sent * link) + 1e-12
        each_reducer = np.where(usage.reduced > 0, 1 / usage.reducers, 0)
        servers = usage.servers

        def done_within(seconds: float) -> Floats:
            return np.where(slow, np.minimum(seconds / whole_share, 1), 1)

        def sent_with(done: Floats) -> Floats:
            sent: Floats = usage.sent * done + each_reducer * (cover @ (1 - done))
            return sent

        def needed_after(seconds: float) -> float:
            sent = sent_with(done_within(seconds))
            mapping = self._work(usage.mapped, sent, usage.received) * self._crowd
            network = self._network(sent, usage.received, servers, transport)
            return max(mapping[~slow].max(), network)

        too_short = 0.0
        enough = float(whole_share[slow].max())
        if needed_after(enough) > enough * (1 + 1e-9):
            return usage, 1.0
        enough = min(enough, 2 * needed_after(0))
        for _ in range(HALVINGS):
            middle = (too_short + enough) / 2
            if needed_after(middle) > middle * (1 + 1e-9):
                too_short = middle
            else:
                enough = middle
        done = done_within(enough)
        as_run = replace(usage, mapped=usage.mapped * done, sent=sent_with(done))
        return as_run, float(cover @ done / cover.sum())

    def _work(self, mapped: Floats, sent: Floats, received: Floats) -> Floats:
        """Each server's processor seconds, but for those of each round and of reducing."""
        moving = self.value_bytes * (sent * self.costs.sent + received * self.costs.received)
        work: Floats = mapped * self._mapping + moving
        return work

    def _network(self, sent: Floats, received: Floats, servers: int, transport: str) -> float:
        links = np.maximum(sent, received) * self._link_seconds(transport)
        if self.cluster.network == "shared":
            together = sent.sum() * self._medium_seconds(transport)
        else:
            together = self.costs.contention * links.sum() / max(servers, 1)
        return float(max(links.max(), together))

    def _rounds(self, usage: Usage) -> list[int]:
        """The numbers to choose from, the greatest first."""
        routes = usage.routes
        mapped = usage.mapped * self.input_bytes
        extent = Extent(
            size=self.input_bytes,
            busiest=mapped.max(),
            batches=usage.batches,
            functions=usage.functions,
            pairs=routes.pairs,
            bundle=self.input_bytes * routes.load / routes.bundles if routes.bundles else inf,
        )
        needed = rounds_to_fit(float((mapped / self._store).max()), 1)
        return [max(rounds, needed) for rounds in extent.options()]

    def _heard(self, usage: Usage) -> Floats:
        """With too many sets of receivers, neighbours share groups, and hear more."""
        receivers = max(usage.uses / max(usage.terms, 1) - 1, 1)
        neighbours = ceil(max(usage.routes.groups / self.costs.groups, 1) ** (1 / receivers))
        if neighbours == 1:
            return usage.received
        heard: Floats = np.minimum(usage.received * neighbours, usage.sent.sum())
        return heard

    def _link_seconds(self, transport: str) -> Floats:
        """To carry all values over each server's link."""
        rates = np.minimum(self.links, self._top_rate(transport))
        seconds: Floats = self.value_bytes * self.costs.headers / rates
        return seconds

    def _medium_seconds(self, transport: str) -> float:
        """To carry all values over the medium that the servers share, if they do."""
        if self.cluster.network != "shared":
            return 0.0
        return self.value_bytes * self.costs.headers / min(self._rate, self._top_rate(transport))

    def _top_rate(self, transport: str) -> float:
        if transport == "multicast":
            return self.cluster.multicast_rate or inf
        return inf

    def _elapsed(self, work: Floats) -> float:
        """For each server to do that many processor seconds of work."""
        pooled = max(work.max(), (np.bincount(self._machine, work) / self._cores).max())
        crowd = np.bincount(self._machine, work > 0) / self._cores  # the idle are in nobody's way
        crowded = max(pooled, (work * crowd[self._machine]).max())
        return float(pooled + self.costs.crowding * (crowded - pooled))

    def traffic(self, sends: Mapping[Address, float], transport: str) -> tuple[Floats, Floats]:
        """What each server sends and receives, for messages of these sizes."""
        sent = [0.0] * self.K
        received = [0.0] * self.K
        for send, size in sends.items():
            for k, times in senders_of(send, transport):
                sent[k] += size * times
            for k in members(send.receivers):
                received[k] += size
        return np.array(sent), np.array(received)

    def usage(self, plan: Plan, transport: str) -> Usage:
        """Of a plan whose servers have the names of the cluster's."""
        number = {name: k for k, name in enumerate(self.cluster.names)}
        shares = [float(batch.share) for batch in plan.batches]
        mapped = np.zeros(self.K)
        reduced = np.zeros(self.K)
        for server in plan.servers:
            if server.name not in number:
                raise InputError(f"the cluster has no server named {server.name!r}")
            mapped[number[server.name]] = sum(shares[b] for b in plan.mapped[server.name])
            reduced[number[server.name]] = len(server.reduces) / plan.functions
        terms = uses = 0
        for message in plan.messages:
            terms += len(message.terms)
            uses += len(message.terms) * (1 + len(message.receivers))
        sends = _sizes_by_address(plan, shares, number)
        sent, received = self.traffic(sends, transport)
        optional = {number[name] for name in chain(*crews(plan))}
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
            cover=self._cover(sends, optional, transport),
        )

    def _cover(
        self, sends: Mapping[Address, float], optional: set[int], transport: str
    ) -> Floats | None:
        cover = np.zeros(self.K)
        for send, size in sends.items():
            if send.sender in optional:
                _, times = next(senders_of(send, transport))
                ratio = cover_ratio(send.receivers.bit_count(), transport)
                cover[send.sender] += size * times * ratio
        return cover if cover.any() else None

    def minimise_time(self, programme: Programme, transport: str) -> None:
        """Give a programme the linear part of `predict` as its cost.

        It must have a column ("reduce", k), and subtract what server k does from the rows
        ("mapped", k), ("sent", k) and ("received", k).
        """
        link = self._link_seconds(transport)
        mapping: list[WeightedSum] = []
        reducing: list[WeightedSum] = []
        for k in range(self.K):
            mapped = ("mapped", k)
            sent = ("sent", k)
            received = ("received", k)
            for name in mapped, sent, received:
                programme.put(name, name, 1)
            for name in sent, received:
                _at_least(programme, "network", ("link", name), {name: link[k]})
            reducing.append(self._reducing_seconds(programme, k))
            work: WeightedSum = {
                mapped: self._mapping[k],
                sent: self.value_bytes * self.costs.sent,
                received: self.value_bytes * self.costs.received,
            }
            mapping.append(work)
            for column, seconds in work.items():
                programme.costs[column] = THRIFT * seconds / self.K
        medium = self._medium_seconds(transport)
        _at_least(programme, "network", "medium", {("sent", k): medium for k in range(self.K)})
        self._bound_elapsed(programme, "mapping", mapping)
        self._bound_elapsed(programme, "reducing", reducing)
        for part in "mapping", "network":
            _at_least(programme, "pace", ("pace", part), {part: 1})
            programme.costs[part] = 1 / TYPICAL_ROUNDS
        programme.costs |= {"pace": 1 - 1 / TYPICAL_ROUNDS, "reducing": 1}

    def _reducing_seconds(self, programme: Programme, k: int) -> WeightedSum:
        """With a column for what server k spills, if it can run out of memory."""
        seconds: dict[Hashable, float] = {("reduce", k): self._reducing[k]}
        if self._store[k] < self.value_bytes:
            _at_least(programme, ("spilled", k), ("memory", k), {("reduce", k): 1})
            programme.require(("memory", k), -self._store[k] / self.value_bytes)
            seconds["spilled", k] = self.value_bytes * self.costs.spilled
        return seconds

    def _bound_elapsed(self, programme: Programme, part: str, work: Sequence[WeightedSum]) -> None:
        """`_elapsed`, as rows, if no server is idle."""
        pooled = (part, "pooled")
        crowded = (part, "crowded")
        machines: dict[int, dict[Hashable, float]] = defaultdict(dict)
        for k, own in enumerate(work):
            machine = self._machine[k]
            for column, seconds in own.items():
                machines[machine][column] = seconds / self._cores[machine]
            _at_least(programme, pooled, (pooled, k), own)
            _at_least(programme, crowded, (crowded, k), own, self._crowd[k])
        for machine, joint in machines.items():
            _at_least(programme, pooled, (part, "machine", machine), joint)
        crowding = self.costs.crowding
        _at_least(programme, part, part, {pooled: 1 - crowding, crowded: crowding})


def _at_least(
    programme: Programme, column: Hashable, row: Hashable, sum_of: WeightedSum, times: float = 1
) -> None:
    """Add a row that says: the column is at least that many times the sum."""
    programme.put(row, column, 1)
    for name, coefficient in sum_of.items():
        programme.put(row, name, -coefficient * times)


def _machine_numbers(cluster: Cluster) -> Indices:
    """Each server's machine. A server that names none has one to itself."""
    numbers: dict[str | int, int] = {}
    machines = []
    for k, node in enumerate(cluster.servers):
        name = k if node.machine is None else node.machine
        machines.append(numbers.setdefault(name, len(numbers)))
    return np.array(machines)


def _cores(cluster: Cluster, machines: Indices) -> Floats:
    """Each machine's processors: by default, one for each server."""
    cores = np.bincount(machines).astype(float)
    for node, machine in zip(cluster.servers, machines, strict=True):
        if node.cores:
            cores[machine] = node.cores
    return cores


def _sizes_by_address(
    plan: Plan, shares: Sequence[float], number: Mapping[str, int]
) -> dict[Address, float]:
    # Messages are many and addresses few, so names become numbers only after the adding up.
    by_names: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
    for message in plan.messages:
        longest = max([shares[term.batch] * (term.span / term.parts) for term in message.terms])
        by_names[message.sender, message.receivers] += longest / plan.functions
    sizes: dict[Address, float] = defaultdict(float)
    for (sender, receivers), size in by_names.items():
        sizes[Address(number[sender], set_of([number[name] for name in receivers]))] += size
    return sizes


def count_routes(sends: Mapping[Address, float]) -> Routes:
    reached: dict[int, int] = defaultdict(int)
    groups = set()
    for send in sends:
        reached[send.sender] |= send.receivers
        groups.add(send.receivers)
    pairs = sum(map(int.bit_count, reached.values()))
    return Routes(pairs, len(groups), bundles=len(sends), load=sum(sends.values()))
