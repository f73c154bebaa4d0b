"""Predict how long a job takes, from a setting's formulas: no plan is built.

    start | map, send and schedule, overlapped round by round | reduce

The slowest of the three overlapped parts sets the pace, and the others add one round's worth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, comb

from design.setting import Setting

# The executor's costs in seconds, fitted to the runs in docs/benchmarks.md.
START = 0.7  # imports, connecting and sampling
TASK = 0.002  # on the scheduler
TERM = 12e-6  # to build, prove and schedule one term of a plan
BLOCK = 200e-6  # to map one batch's slice of a round, beside its bytes
HEADERS = 1.07  # bytes on the wire for each byte of a message

# How the executor divides its work. It takes these from here, so the two cannot drift apart.
ROUND_BYTES = 24_000_000  # input that the busiest server maps in a round
PAIR_BYTES = 3_000_000  # input in a round for each sender and receiver, who cost two tasks
SMALLEST_BLOCK = 256_000  # below this, padding and Python's overhead begin to tell
FEWEST_ROUNDS = 4  # for mapping, sending and decoding to overlap
MAX_GROUPS = 256  # switches track few; with more sets of receivers, all share one group

PLAIN_ROUNDS = 4  # blocks for each worker of a plain all-to-all
PARTS = ("start", "map", "network", "scheduler", "reduce")


@dataclass(frozen=True)
class Cluster:
    """Speeds and rates are in bytes a second."""

    #: How fast each server maps its input, fastest first.
    speeds: Sequence[float]
    #: Of the one shared medium, or of each server's own link.
    rate: float
    shared: bool
    multicast: bool = True
    #: The slowest `thin` servers are on links that carry only `thin_rate`.
    thin: int = 0
    thin_rate: float = float("inf")

    def slowest_link(self, servers: int) -> float:
        """Among the fastest `servers`."""
        has_thin = servers > len(self.speeds) - self.thin
        return min(self.rate, self.thin_rate) if has_thin else self.rate


@dataclass(frozen=True)
class Job:
    input_bytes: float
    value_bytes: float
    #: How fast a server reduces bytes of values, over how fast it maps bytes of input.
    reduce_ratio: float = 1.0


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

    @property
    def seconds(self) -> float:
        *hidden, longest = sorted((self.map, self.network, self.scheduler))
        return self.start + longest + sum(hidden) / self.rounds + self.reduce

    @property
    def bound_by(self) -> str:
        return max(PARTS, key=lambda part: getattr(self, part))


def overlapping_rounds(busiest: float, size: float, batches: int, pairs: int) -> int:
    """Rounds for `size` bytes of input, `busiest` of them on one server, if memory allows."""
    worth_their_tasks = int(size) // (max(pairs, 1) * PAIR_BYTES)
    wished = max(FEWEST_ROUNDS, min(ceil(busiest / ROUND_BYTES), worth_their_tasks))
    return max(1, min(wished, int(size) // (batches * SMALLEST_BLOCK)))


def plain(cluster: Cluster, job: Job) -> Prediction:
    """A tuned all-to-all on Dask, whose scheduler gives faster workers more of the work."""
    K, speed = len(cluster.speeds), sum(cluster.speeds)
    moved = job.value_bytes * (1 - 1 / K) * HEADERS
    network = max(moved / K / cluster.slowest_link(K), cluster.shared * moved / cluster.rate)
    tasks = (PLAIN_ROUNDS + 1) * K  # as in Dask's P2P shuffle, with no task for each pair
    reduce = job.value_bytes / (speed * job.reduce_ratio)
    return Prediction(
        START, job.input_bytes / speed, network, tasks * TASK, reduce, PLAIN_ROUNDS, tasks
    )


def coded(cluster: Cluster, job: Job, setting: Setting, transport: str) -> Prediction:
    """The setting must have a whole level, and fit the limits on a plan's size."""
    size, n = setting.size, setting.reducers
    # The slowest reducer and the slowest server of all, with their shares of the input.
    mappers = [(cluster.speeds[n - 1], setting.mu1), (cluster.speeds[-1], setting.mu2 or 0)]
    busiest = job.input_bytes * setting.largest_share
    pairs = setting.senders * (n - (not setting.has_helpers))  # at most
    rounds = overlapping_rounds(busiest, job.input_bytes, size.batches, pairs)
    blocks = rounds * size.batches * BLOCK
    # A round has maps and encodes, and a send and a decode for each pair.
    tasks = rounds * (setting.K + setting.senders + 2 * pairs) + setting.functions
    return Prediction(
        start=START + size.terms * TERM,
        map=max(share * (job.input_bytes / speed + blocks) for speed, share in mappers),
        network=job.value_bytes * HEADERS * _seconds_a_byte(cluster, setting, transport),
        scheduler=tasks * TASK,
        reduce=job.value_bytes / (n * cluster.speeds[n - 1] * job.reduce_ratio),
        rounds=rounds,
        tasks=tasks,
    )


def _seconds_a_byte(cluster: Cluster, setting: Setting, transport: str) -> float:
    """For each byte of values, the time of the busiest link or of the medium."""
    n, load, lacking = setting.reducers, setting.load, 1 - setting.mu1
    sent = lacking if transport == "unicast" else load
    passed_on = lacking - load if transport == "relay" else 0
    floods = transport == "multicast" and count_groups(setting) > MAX_GROUPS
    heard = load if floods else lacking / n
    return max(
        (sent if setting.has_helpers else sent + passed_on)
        / (setting.senders * cluster.slowest_link(setting.K)),
        heard / cluster.slowest_link(n),
        cluster.shared * (sent + passed_on) / cluster.rate,
    )


def count_groups(setting: Setting) -> int:
    """The distinct sets of receivers, at most."""
    size = setting.size
    receivers = Fraction(size.terms, size.messages)
    distinct = size.messages // (setting.b if setting.has_helpers else 1)
    return min(distinct, comb(setting.reducers, int(receivers)))
