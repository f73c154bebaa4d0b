"""Who maps and who reduces what, in the planner's own numbers.

A server is its position in the cluster, and a size is a whole number of some unit. A solver's
answer is in shares, so this is also where shares become whole batches and whole functions.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise
from math import ceil, inf, lcm
from typing import NamedTuple

from design import limits
from design.errors import InputError
from design.plan import Batch, Message, Plan, Server
from design.planner.bitsets import ServerSet, members, set_of, union

#: Up to this many servers, a programme may list every set of them.
EXACT_SERVERS = 8
#: Shares that were found in floats are rounded to this many parts.
GRID = 720_720
#: More functions mean more terms, so a server may get this much more than its ideal share.
OVERLOAD = 1.06
#: The N to try: all up to this, and these multiples of the number of reducers.
FEW_FUNCTIONS = 24
MULTIPLES = (1, 1.25, 1.5, 2, 2.5, 3, 4)

#: The functions that each server reduces.
Functions = Sequence[Sequence[int]]
#: For each server, the share of the functions that it must have, if that is fixed.
FixedShares = Sequence[Fraction | None]


class NumericBatch(NamedTuple):
    """A batch in the planner's numbers."""

    size: int
    mappers: ServerSet


class NumericPlan(NamedTuple):
    """A plan in the planner's numbers, with no messages yet."""

    names: Sequence[str]
    functions: Functions
    batches: Sequence[NumericBatch]

    @classmethod
    def of(cls, plan: Plan) -> "NumericPlan":
        unit = lcm(*(batch.share.denominator for batch in plan.batches))
        names = [server.name for server in plan.servers]
        number = {name: k for k, name in enumerate(names)}
        batches = []
        for batch in plan.batches:
            mappers = set_of(map(number.__getitem__, batch.mappers))
            size = batch.share.numerator * (unit // batch.share.denominator)  # Fractions are slow
            batches.append(NumericBatch(size, mappers))
        return cls(names, [server.reduces for server in plan.servers], batches)

    @property
    def size(self) -> int:
        return sum(batch.size for batch in self.batches)

    @property
    def all_values(self) -> int:
        """The length of all values together. Each is as long as its batch is large."""
        return self.size * len(reducers_of(self.functions))

    def finer(self, times: int) -> "NumericPlan":
        """The same, in units that are so many times smaller."""
        batches = [NumericBatch(size * times, mappers) for size, mappers in self.batches]
        return self._replace(batches=batches)

    def plan(self, messages: Iterable[Message] = ()) -> Plan:
        """As a real plan, in which the servers that reduce are the fast ones."""
        servers = []
        for name, reduces in zip(self.names, self.functions, strict=True):
            servers.append(Server(name, "fast" if reduces else "slow", tuple(reduces)))
        named = {}
        for mappers in {batch.mappers for batch in self.batches}:
            named[mappers] = tuple([self.names[k] for k in members(mappers)])
        total = self.size
        batches = [Batch(Fraction(size, total), named[mappers]) for size, mappers in self.batches]
        return Plan(tuple(servers), tuple(batches), tuple(messages))


@dataclass(frozen=True)
class Problem:
    """What is fixed while the load is made least: who reduces, and a placement or a storage."""

    K: int
    #: The share of the functions that each set of servers reduces.
    reducers: Mapping[ServerSet, Fraction]
    #: The share of the input that each set of servers maps. With `storage` it is only an example.
    placement: Mapping[ServerSet, Fraction]
    #: The share of the input that each server can hold, if any placement within that may be used.
    storage: Sequence[Fraction] | None = None

    @classmethod
    def of(cls, plan: Plan, storage: Sequence[Fraction] | None = None) -> "Problem":
        numeric = NumericPlan.of(plan)
        sizes: Counter[ServerSet] = Counter()
        for size, mappers in numeric.batches:
            sizes[mappers] += size
        total = numeric.size
        placement = {mappers: Fraction(size, total) for mappers, size in sizes.items()}
        return cls(len(numeric.names), _shares_by_reducers(numeric.functions), placement, storage)

    @classmethod
    def within(cls, storage: Sequence[Fraction], functions: Functions) -> "Problem":
        return cls(len(storage), _shares_by_reducers(functions), {}, storage)

    @property
    def everyone(self) -> ServerSet:
        return (1 << self.K) - 1

    @property
    def reducing(self) -> ServerSet:
        """The servers that reduce anything."""
        return union(self.reducers)

    @property
    def has_several_reducers(self) -> bool:
        return any(group.bit_count() > 1 for group in self.reducers)


def reducers_of(functions: Functions) -> dict[int, ServerSet]:
    """From the functions of each server to the servers of each function."""
    reducers: dict[int, ServerSet] = defaultdict(int)
    for k, own in enumerate(functions):
        for function in own:
            reducers[function] |= 1 << k
    return reducers


def _shares_by_reducers(functions: Functions) -> dict[ServerSet, Fraction]:
    groups = reducers_of(functions).values()
    return {group: Fraction(count, len(groups)) for group, count in Counter(groups).items()}


# From shares of the input to whole batches


def rounded(shares: Iterable[float], size: int) -> list[int]:
    """Shares of `size` in whole units. Rounding their running total keeps errors from adding up."""
    ends = [size * round(total * GRID) // GRID for total in accumulate(shares, initial=0)]
    return [stop - start for start, stop in pairwise(ends)]


def wrap_around(amounts: Mapping[int, int], size: int) -> list[NumericBatch]:
    """Batches in which each server maps its amount: laid end to end round a circle of that size."""
    # At each point of the circle, the servers that begin or cease to map there.
    changes: dict[int, ServerSet] = defaultdict(int, {0: 0, size: 0})
    start = 0
    for k, amount in sorted(amounts.items()):
        stop = start + amount
        if amount == size:
            edges = [0, size]
        elif stop <= size:
            edges = [start, stop]
        else:
            edges = [start, 0, stop - size]
        for edge in edges:
            changes[edge] ^= 1 << k
        start = stop % size
    batches = []
    mappers = 0
    for start, stop in pairwise(sorted(changes)):
        mappers ^= changes[start]
        batches.append(NumericBatch(stop - start, mappers))
    return batches


# From shares of the functions to whole functions


def number_functions(counts: Sequence[int]) -> Functions:
    """The functions of each server, from how many it has."""
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def deal_functions(
    weights: Sequence[float],
    fixed: FixedShares,
    functions: int | None = None,
    overload: float = OVERLOAD,
) -> list[int]:
    """How many functions each server gets: its fixed share, or else of the rest by its weight.

    Unless `functions` is given, N rises until no server gets over `overload` times its ideal share.
    """
    rest = 1 - sum(filter(None, fixed))
    free = [k for k, share in enumerate(fixed) if share is None]
    if not any(weights[k] for k in free):
        weights = [1] * len(fixed)
    free_weight = sum(weights[k] for k in free)
    ideal = [float(share or 0) for share in fixed]
    for k in free:
        ideal[k] = float(rest) * (weights[k] / free_weight)
    if functions is not None:
        return _apportion(ideal, functions)
    best: list[int] = []
    least_overload = inf
    for N in _numbers_to_try(fixed, reducers=len(ideal) - ideal.count(0)):
        counts = [int((share or 0) * N) for share in fixed]
        dealt = _apportion([ideal[k] for k in free], int(rest * N))
        overloads = []
        for k, count in zip(free, dealt, strict=True):
            counts[k] = count
            if count:
                overloads.append(count / N / ideal[k])
        worst = max(overloads, default=1)
        if worst < least_overload:
            best = counts
            least_overload = worst
        if worst <= overload:
            break
    return best


def _numbers_to_try(fixed: FixedShares, reducers: int) -> list[int]:
    """The N to try, in rising order. Each makes the fixed shares whole."""
    step = lcm(*(share.denominator for share in fixed if share))
    if step > limits.MAX_FUNCTIONS:
        raise InputError(
            f"these shares of the functions need over {limits.MAX_FUNCTIONS:,} functions: "
            'write them as simpler fractions, such as "1/3"'
        )
    wished = {*range(1, FEW_FUNCTIONS + 1), *(round(reducers * multiple) for multiple in MULTIPLES)}
    return sorted({ceil(N / step) * step for N in wished if reducers / 2 <= N})


def _apportion(weights: Sequence[float], count: int) -> list[int]:
    """Deal out that many functions. Each that is left over goes where it overloads least."""
    if not count:
        return [0] * len(weights)
    total = sum(weights)
    counts = [int(count * weight / total) for weight in weights]
    loads = [((counts[k] + 1) / weight, k) for k, weight in enumerate(weights) if weight]
    heapify(loads)
    for _ in range(count - sum(counts)):
        k = loads[0][1]
        counts[k] += 1
        heapreplace(loads, ((counts[k] + 1) / weights[k], k))
    return counts
