"""How long a job takes, from what its plan asks of each server.

    start | map, send and schedule, overlapped round by round | reduce

The slowest of the three overlapped parts sets the pace, and the others add one round's worth.
Nobody waits for a slow server whose batches the reducers have too: see `Model._with_backup`.

The sizes of rounds are here too. The executor cuts its jobs by them, so the two always agree.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from design import display
from design.planner.cluster import Cluster
from design.planner.usage import Floats, Usage
from design.planner.workload import Workload

TRANSPORTS = ("unicast", "multicast", "relay")
PARTS = ("start", "map", "network", "scheduler", "reduce")

# For a cluster that does not say.
DEFAULT_SPEED = 200e6
DEFAULT_RATE = 125e6

#: To find how long a shuffle with slow servers lasts.
BISECTION_STEPS = 12
#: It is added to a divisor that may be 0.
TINY = 1e-12

#: Bytes of input that the busiest server maps in a round: as a rule, and at most.
USUAL_ROUND = 24_000_000
LARGEST_ROUND = 64_000_000
FEWEST_ROUNDS = 4  # for mapping, sending and decoding to overlap
WINDOW = 3  # rounds under way at once
# A block is one round's part of a batch. Below these sizes in a round, padding and overheads tell.
SMALLEST_BLOCK = 256_000
SMALLEST_VALUE = 16_000
SMALLEST_BUNDLE = 100_000
PAIR_BYTES = 1_000_000  # of input in a round, for each pair of a sender and a receiver
#: Fewer rounds need more memory, so they must be this much quicker.
FEWER_ROUNDS = 1.01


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
    #: To hold it until it is reduced. Fresh memory is slow, which a short trial does not show.
    kept: float = 4e-9
    spilled: float = 3e-9
    #: Bytes on the wire for each byte of a message.
    headers: float = 1.07
    #: How much longer a switch's links take when all are busy at once, and hold each other up.
    contention: float = 1.25
    #: How much of the time a busy worker cannot use the processors that its neighbours leave.
    core_contention: float = 0.15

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


class JobSizes(NamedTuple):
    """The sizes of a job under a plan, over all rounds. Amounts are in bytes."""

    size: int
    #: What the busiest server maps.
    busiest: float
    batches: float
    functions: int
    #: How many pairs there are of a sender and one of its receivers.
    pairs: float
    #: What a sender has for one set of receivers, on average.
    bundle: float = inf

    def usual_rounds(self) -> int:
        """More rounds overlap better, for as long as blocks and messages stay large."""
        wished = min(ceil(self.busiest / USUAL_ROUND), self.size / max(self.pairs, 1) / PAIR_BYTES)
        block = max(SMALLEST_BLOCK, self.functions * SMALLEST_VALUE)
        most = min(self.size / self.batches / block, self.bundle / SMALLEST_BUNDLE)
        return max(1, int(min(max(wished, FEWEST_ROUNDS), most)))

    def options(self) -> list[int]:
        """The usual number, and fewer for a job in which overheads matter more than overlap."""
        usual = self.usual_rounds()
        fewest = self.busiest / LARGEST_ROUND
        fewer = (usual * eighths // 8 for eighths in (6, 4, 2))
        return [usual, *sorted({n for n in fewer if n and n >= fewest}, reverse=True)]


def rounds_to_fit(mapped: float, budget: float) -> int:
    """Enough rounds that `WINDOW` of them fit in the budget, for a server that maps so much."""
    return ceil(WINDOW * mapped / budget)


class Machines:
    """Which servers share processors. A server that names no machine has one to itself."""

    def __init__(self, cluster: Cluster) -> None:
        numbers: dict[str | int, int] = {}
        machines = []
        for k, node in enumerate(cluster.servers):
            name = k if node.machine is None else node.machine
            machines.append(numbers.setdefault(name, len(numbers)))
        #: The number of each server's machine.
        self.of_server = np.array(machines)
        servers = np.bincount(self.of_server)
        #: Of each machine: by default, one for each server.
        self.cores = servers.astype(float)
        for node, machine in zip(cluster.servers, machines, strict=True):
            if node.cores:
                self.cores[machine] = node.cores
        #: For each server, how many servers share each of its processors.
        self.servers_per_core: Floats = np.maximum(servers / self.cores, 1)[self.of_server]

    def elapsed(self, work: Floats, core_contention: float) -> float:
        """The seconds in which each server does that many processor seconds of work.

        They lie between two cases: a machine's processors are lent to whichever of its servers has
        work left, or they are split equally among them.
        """
        by_machine = np.bincount(self.of_server, work) / self.cores
        if_lent = max(work.max(), by_machine.max())
        # The idle are in nobody's way.
        busy_per_core = np.bincount(self.of_server, work > 0) / self.cores
        if_split = max(if_lent, (work * busy_per_core[self.of_server]).max())
        return float(if_lent + core_contention * (if_split - if_lent))


class Model:
    """The costs of one workload on one cluster. Arrays have an entry for each server."""

    def __init__(self, cluster: Cluster, workload: Workload, costs: Costs) -> None:
        nodes = cluster.servers
        self.cluster = cluster
        self.costs = costs
        self.K = len(nodes)
        self.input_bytes = workload.size
        self.value_bytes = workload.size * workload.value_ratio
        self.machines = Machines(cluster)
        # A server's speed was measured with all of them busy.
        speeds = (
            np.array([node.speed or DEFAULT_SPEED for node in nodes])
            * self.machines.servers_per_core
        )
        #: Processor seconds to do all of the job's mapping, and all of its reducing.
        self.mapping: Floats = self.input_bytes / (speeds * workload.map_ratio)
        for_each_byte = 1 / (speeds * workload.reduce_ratio) + costs.kept
        self.reducing: Floats = self.value_bytes * for_each_byte
        memory = np.array([node.memory or inf for node in nodes], float)
        #: The bytes of values that a server can keep without spilling.
        self.memory_for_values: Floats = memory * costs.memory_share
        self._rate = cluster.rate or DEFAULT_RATE
        self.links: Floats = np.array([node.rate or self._rate for node in nodes], float)
        #: Seconds to do the whole job's mapping and reducing, with all servers busy.
        self._computing: Floats = (self.mapping + self.reducing) * self.machines.servers_per_core

    @cached_property
    def capacities(self) -> Floats:
        """In proportion to how much of an all-to-all each server gets through in a second."""
        seconds: Floats = np.maximum(self._computing, self.value_bytes / self.links)
        return 1 / (seconds + TINY)

    @cached_property
    def least_seconds(self) -> float:
        """The seconds that would be left if moving values cost nothing."""
        speeds = 1 / (self._computing + TINY)
        return self.costs.start + 1 / float(speeds.sum())

    def predict(self, planned: Usage, transport: str) -> Prediction:
        """The time of a plan with this usage, in the number of rounds that is quickest."""
        costs = self.costs
        usage, slow_share = self._with_backup(planned, transport)
        received = self._heard(planned) if transport == "multicast" else usage.received
        start = max(costs.start, usage.servers * costs.join) + usage.terms * costs.term
        network = self._network(usage.sent, received, usage.servers, transport)
        spilled = np.maximum(usage.reduced * self.value_bytes - self.memory_for_values, 0)
        reducing = usage.reduced * self.reducing + spilled * costs.spilled
        reduce = self.machines.elapsed(reducing, costs.core_contention)

        work = self._work(usage.mapped, usage.sent, received)
        overhead = self._overhead_a_round(usage)
        options = []
        for rounds in self._rounds(planned):
            tasks = rounds * usage.servers * costs.tasks_a_round
            busy = work + rounds * overhead
            if usage.backup is not None:  # a slow server stops when the others are done
                busy = np.minimum(busy, busy[usage.backup == 0].max())
            prediction = Prediction(
                start=start,
                map=self.machines.elapsed(busy, costs.core_contention),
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

    # Processors

    def _work(self, mapped: Floats, sent: Floats, received: Floats) -> Floats:
        """Each server's processor seconds, but for those of each round and of reducing."""
        moving = self.value_bytes * (sent * self.costs.sent + received * self.costs.received)
        work: Floats = mapped * self.mapping + moving
        return work

    def _overhead_a_round(self, usage: Usage) -> Floats:
        """Each server's processor seconds in a round, however few bytes the round has."""
        costs = self.costs
        traffic = usage.sent + usage.received
        all_coding = usage.uses * costs.use + usage.routes.pairs * costs.pair
        coding = all_coding * traffic / max(traffic.sum(), TINY)
        mapping = usage.mapped * usage.batches * costs.block
        tasks = np.where(usage.mapped + usage.reduced > 0, costs.tasks_a_round * costs.step, 0)
        overhead: Floats = mapping + coding + tasks
        return overhead

    def _rounds(self, usage: Usage) -> list[int]:
        """The numbers of rounds to choose from, the greatest first."""
        routes = usage.routes
        mapped = usage.mapped * self.input_bytes
        sizes = JobSizes(
            size=self.input_bytes,
            busiest=mapped.max(),
            batches=usage.batches,
            functions=usage.functions,
            pairs=routes.pairs,
            bundle=self.input_bytes * routes.load / routes.bundles if routes.bundles else inf,
        )
        needed = rounds_to_fit(float((mapped / self.memory_for_values).max()), budget=1)
        return [max(rounds, needed) for rounds in sizes.options()]

    # The network

    def _network(self, sent: Floats, received: Floats, servers: int, transport: str) -> float:
        """The seconds of the busiest link, or of what all servers share if that takes longer."""
        links = np.maximum(sent, received) * self.link_seconds(transport)
        if self.cluster.network == "shared":
            together = sent.sum() * self.medium_seconds(transport)
        else:
            together = self.costs.contention * links.sum() / max(servers, 1)
        return float(max(links.max(), together))

    def _heard(self, usage: Usage) -> Floats:
        """What each server takes off the wire by multicast.

        With more sets of receivers than multicast groups, neighbouring servers share their groups,
        and each hears its neighbours' messages too.
        """
        receivers = max(usage.uses / max(usage.terms, 1) - 1, 1)
        neighbours = ceil(max(usage.routes.groups / self.costs.groups, 1) ** (1 / receivers))
        if neighbours == 1:
            return usage.received
        heard: Floats = np.minimum(usage.received * neighbours, usage.sent.sum())
        return heard

    def link_seconds(self, transport: str) -> Floats:
        """The seconds that each server's link would take to carry all values."""
        rates = np.minimum(self.links, self._top_rate(transport))
        seconds: Floats = self.value_bytes * self.costs.headers / rates
        return seconds

    def medium_seconds(self, transport: str) -> float:
        """The seconds that a shared network would take to carry all values, or 0 if switched."""
        if self.cluster.network != "shared":
            return 0.0
        return self.value_bytes * self.costs.headers / min(self._rate, self._top_rate(transport))

    def _top_rate(self, transport: str) -> float:
        if transport == "multicast":
            return self.cluster.multicast_rate or inf
        return inf

    # Slow servers

    def _with_backup(self, usage: Usage, transport: str) -> tuple[Usage, float | None]:
        """The usage once the reducers back up slow servers, and the share that those still send.

        The longer the shuffle lasts, the more they send, and the less the reducers have left to
        send for them. So it lasts for the one time that is just enough for what is then left.
        """
        if usage.backup is None:
            return usage, None
        backup = usage.backup
        is_slow = backup > 0
        servers_per_core = self.machines.servers_per_core
        servers = usage.servers
        computing = self._work(usage.mapped, usage.sent, usage.received) * servers_per_core
        sending = usage.sent * self.link_seconds(transport)
        seconds_for_all = np.maximum(computing, sending) + TINY
        share_of_backup = np.where(usage.reduced > 0, 1 / usage.reducers, 0)

        def done_within(seconds: float) -> Floats:
            """The share of its work that each server does."""
            return np.where(is_slow, np.minimum(seconds / seconds_for_all, 1), 1)

        def sent_with(done: Floats) -> Floats:
            backed_up = backup @ (1 - done)
            sent: Floats = usage.sent * done + share_of_backup * backed_up
            return sent

        def needed(given: float) -> float:
            """The seconds that the others need, if the slow servers are given so many."""
            sent = sent_with(done_within(given))
            mapping = self._work(usage.mapped, sent, usage.received) * servers_per_core
            network = self._network(sent, usage.received, servers, transport)
            return max(mapping[~is_slow].max(), network)

        def is_too_short(seconds: float) -> bool:
            return needed(seconds) > seconds * (1 + 1e-9)

        slowest = float(seconds_for_all[is_slow].max())
        if is_too_short(slowest):  # the slow servers are done before the others
            return usage, 1.0
        too_short = 0.0
        enough = min(slowest, 2 * needed(0))
        for _ in range(BISECTION_STEPS):
            middle = (too_short + enough) / 2
            if is_too_short(middle):
                too_short = middle
            else:
                enough = middle
        done = done_within(enough)
        backed_up_usage = replace(usage, mapped=usage.mapped * done, sent=sent_with(done))
        return backed_up_usage, float(backup @ done / backup.sum())
