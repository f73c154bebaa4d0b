"""From a solution by pools to a plan's messages, with few pieces however awkward its fractions.

Cutting all values by the solution's common denominator could take millions of pieces. But the
solutions are a cone, so this one is a sum of solutions that have small whole numbers:

    solution  =  0.0137 × (a pattern of 3 pieces and 2 XORs)  +  0.25 × (another pattern)  +  …

Each *pattern* gets XORs of its own, and its pieces are as long as its weight.
So `pool_messages` has four steps:

    1. `_PathFinder` follows the values through the solution, to see how much takes each path.
    2. `_Remainder` takes one small pattern after another from those amounts, until nothing is left.
    3. `_with_code` finds the XORs of each pattern.
    4. `_drafts` fills the patterns with real values.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from math import inf, lcm
from typing import NamedTuple

from design.plan import Message
from design.planner.bitsets import ServerSet, has, members, set_of, union
from design.planner.linear import Programme, ProgrammeLabel, Solution, Unsolved
from design.planner.messages import Draft, Lane, LanePiece, messages_of, move, side_by_side
from design.planner.one_shot import Demand, Substitution, Xor
from design.planner.placement import NumericPlan, reducers_of
from design.planner.pools import Merged, PieceSet, Pooled, Sent, messages_used, pool_code, unions

#: A pattern's pieces may be cut this many times finer, to find its code.
FINEST = 6
MOST_PIECES = 5_000
#: A pattern is built up one unit at a time, and by a programme if that takes more units.
MOST_UNITS = 60


class _XorInput(ProgrammeLabel, frozen=True):
    """Where the term for one set of wanters enters an XOR."""

    merged: Merged
    wanters: ServerSet


class _Path(ProgrammeLabel, frozen=True):
    """Pieces that start as values or as an XOR, and reach all who want them by these stops."""

    source: Demand | Merged
    stops: tuple[Pooled | _XorInput, ...]


#: A solution says how much takes each path, and how much each server sends of each pool.
_Part = _Path | Sent
#: A sum of those amounts, with these coefficients, that must be at least 0.
_Condition = Mapping[_Part, int]


class _PatternSend(NamedTuple):
    sender: int
    receivers: ServerSet
    pieces: PieceSet


class _Pattern(NamedTuple):
    """A small shuffle of equal pieces."""

    #: Who wants and who holds each piece.
    pieces: Sequence[Demand]
    sends: Sequence[_PatternSend]
    #: The size of each piece, as a share of all values.
    size: Fraction


def pool_messages(numeric: NumericPlan, found: Solution[Fraction]) -> tuple[Message, ...]:
    """The messages for a solution of the programme by pools, or of the one-shot programme."""
    all_values = numeric.all_values
    sizes = {}
    for demand, unsent in _unsent_values(numeric).items():
        sizes[demand] = Fraction(sum(piece.length for piece in unsent), all_values)
    patterns = list(_patterns(_PathFinder(found).amounts(sizes)))

    # Each pattern's pieces must be a whole number of units long.
    times = lcm(*((pattern.size * all_values).denominator for pattern in patterns))
    fine = numeric.finer(times)
    unsent_values = _unsent_values(fine)
    drafts: list[Draft] = []
    for pattern in patterns:
        drafts += _drafts(pattern, unsent_values, length=int(pattern.size * all_values * times))
    return messages_of(drafts, fine)


def _unsent_values(numeric: NumericPlan) -> dict[Demand, Lane]:
    """For each demand, the whole values that it consists of."""
    reducers = sorted(reducers_of(numeric.functions).items())
    unsent_values: dict[Demand, Lane] = defaultdict(deque)
    for number, (size, mappers) in enumerate(numeric.batches):
        for function, group in reducers:
            if wanters := group & ~mappers:
                unsent_values[Demand(wanters, mappers)].append(LanePiece(number, function, 0, size))
    return unsent_values


def _drafts(
    pattern: _Pattern, unsent_values: Mapping[Demand, Lane], length: int
) -> Iterator[Draft]:
    """The pattern's messages, on pieces of that length. They repeat wherever a value ends."""
    lanes: dict[int, Lane] = {}
    for number, demand in enumerate(pattern.pieces):
        lanes[number] = deque()
        move(unsent_values[demand], lanes[number], length)
    for _, pieces in side_by_side(lanes):
        for send in pattern.sends:
            terms = [pieces[number] for number in members(send.pieces)]
            yield Draft(send.sender, members(send.receivers), terms)


# Paths


class _PathFinder:
    """Decomposes a solution, as a flow from the demands to the pools, into paths."""

    def __init__(self, found: Solution[Fraction]) -> None:
        self._sent = found.values_of(Sent)
        self._merged = found.values_of(Merged)
        #: For each demand, the ways in which it is met, and how much of each is not yet used.
        self._left: dict[Demand, dict[Substitution | Pooled | _XorInput, Fraction]] = defaultdict(
            dict
        )
        pooled = found.values_of(Pooled)
        for xor, size in found.values_of(Xor).items():  # each is a pool with one sender
            if len(xor.wanter_sets) > 1:
                self._merged[Merged(xor.wanter_sets, 1 << xor.sender)] = size
            piece = Pooled(xor.receivers, 1 << xor.sender)
            pooled[piece] = pooled.get(piece, 0) + size
            self._sent[Sent(xor.receivers, xor.sender)] = pooled[piece]
        for piece, size in pooled.items():
            self._left[piece.demand][piece] = size
        for merged, size in self._merged.items():
            for demand in merged.demands():
                self._left[demand][_XorInput(merged, demand.wanters)] = size
        for substitution, size in found.values_of(Substitution).items():
            self._left[substitution.demand][substitution] = size

    def amounts(self, sizes: Mapping[Demand, Fraction]) -> dict[_Part, Fraction]:
        amounts: dict[_Part, Fraction] = dict(self._sent.items())
        for demand, size in sizes.items():
            self._follow(demand, demand, size, amounts)
        for merged, size in self._merged.items():
            self._follow(merged, merged.result, size, amounts)
        return amounts

    def _follow(
        self, source: Demand | Merged, start: Demand, size: Fraction, amounts: dict[_Part, Fraction]
    ) -> None:
        """Take the first way that is left at each demand, as far as all of those ways allow."""
        while size:
            steps: dict[Demand, Substitution | Pooled | _XorInput] = {}
            waiting = [start]
            for demand in waiting:
                step = next(way for way, left in self._left[demand].items() if left)
                steps[demand] = step
                if isinstance(step, Substitution):
                    waiting += [other for other in step.others if other not in waiting]
            taken = min(size, *(self._left[demand][step] for demand, step in steps.items()))
            for demand, step in steps.items():
                self._left[demand][step] -= taken
            stops = tuple(step for step in steps.values() if not isinstance(step, Substitution))
            path = _Path(source, stops)
            amounts[path] = amounts.get(path, 0) + taken
            size -= taken


def _conditions(amounts: dict[_Part, Fraction]) -> Iterator[_Condition]:
    """Each pool gets enough messages, and each term that enters an XOR has an XOR that leaves."""
    #: The paths that stop in each pool: by its receivers, and then by holders.
    pools: dict[ServerSet, dict[ServerSet, list[_Path]]] = defaultdict(dict)
    xor_inputs: dict[_XorInput, list[_Path]] = defaultdict(list)
    onward: dict[Demand | Merged, list[_Path]] = defaultdict(list)
    for path in _paths(amounts):
        onward[path.source].append(path)
        for stop in path.stops:
            if isinstance(stop, Pooled):
                pools[stop.receivers].setdefault(stop.holders, []).append(path)
            else:
                xor_inputs[stop].append(path)
    for xor_input, paths in xor_inputs.items():
        yield _condition(onward[xor_input.merged], paths)
    for receivers, pool in pools.items():
        for senders in unions(pool, receivers, inf):
            sent = [Sent(receivers, k) for k in members(senders)]
            only_theirs = []
            for holders, paths in pool.items():
                if not holders & ~senders:
                    only_theirs += paths
            yield _condition([part for part in sent if part in amounts], only_theirs)


def _paths(parts: Iterable[_Part]) -> list[_Path]:
    return [part for part in parts if isinstance(part, _Path)]


def _condition(more: Sequence[_Part], less: Sequence[_Path]) -> _Condition:
    condition = Counter(more)
    condition.subtract(less)
    return condition


# Patterns


def _patterns(amounts: dict[_Part, Fraction]) -> Iterator[_Pattern]:
    """Split the amounts into patterns. The smallest amounts are used up first."""
    parts = sorted(amounts, key=amounts.__getitem__)
    number = {part: n for n, part in enumerate(parts)}
    rows = []
    for condition in _conditions(amounts):
        rows.append({number[part]: sign for part, sign in condition.items() if sign})
    remainder = _Remainder([amounts[part] for part in parts], rows)
    for first in range(len(parts)):
        while first in remainder.amounts:
            point = remainder.built_up(first) or remainder.extreme_ray(first)
            weight = remainder.take(point)
            yield _with_code({parts[n]: count for n, count in point.items()}, weight)


class _Remainder:
    """What is left of a solution. Its parts and its conditions are known by their numbers.

    A *point* is a solution in whole numbers. It may be taken away if it is 0 wherever the remainder
    is, in parts and in conditions. Taking as much of it as possible makes one more of them 0.
    """

    def __init__(self, amounts: Sequence[Fraction], rows: Sequence[dict[int, int]]) -> None:
        self.amounts = dict(enumerate(amounts))
        #: The coefficients of each condition by part, and of each part by condition.
        self._rows = rows
        self._columns: list[dict[int, int]] = [{} for _ in amounts]
        #: The sum of each condition that is above 0.
        self._slack: dict[int, Fraction] = {}
        for condition, row in enumerate(rows):
            for part, sign in row.items():
                self._columns[part][condition] = sign
            if slack := sum((sign * amounts[part] for part, sign in row.items()), Fraction()):
                self._slack[condition] = slack

    def built_up(self, first: int) -> dict[int, int] | None:
        """A point of one `first`, and units that mend each broken condition. None if too many."""
        point: Counter[int] = Counter()
        sums: dict[int, int] = defaultdict(int)
        added = first
        for _ in range(MOST_UNITS):
            point[added] += 1
            for condition, sign in self._columns[added].items():
                sums[condition] += sign
            broken = [row for row, total in sums.items() if self._violation(row, total)]
            if not broken:
                return point
            total = sums[broken[0]]
            menders = [part for part, sign in self._rows[broken[0]].items() if sign * total < 0]
            added = min(menders, key=lambda part: self._added_violation(part, sums))
        return None

    def _violation(self, condition: int, total: int) -> int:
        """How far off the total is. It must be 0 if the remainder's is, and else at least 0."""
        return max(-total, 0) if condition in self._slack else abs(total)

    def _added_violation(self, part: int, sums: Mapping[int, int]) -> int:
        added = 0
        for condition, sign in self._columns[part].items():
            total = sums.get(condition, 0)
            added += self._violation(condition, total + sign) - self._violation(condition, total)
        return added

    def extreme_ray(self, first: int) -> dict[int, int]:
        """The point in which `first` has the largest share. It is an extreme ray of the cone."""
        near = self._ray_programme(first, self._linked(first)).solve().values
        used = [part for part in self.amounts if part in near]
        shares = self._ray_programme(first, used).solve_exactly().values
        unit = lcm(*(share.denominator for share in shares.values()))
        return {part: int(shares[part] * unit) for part in self.amounts if part in shares}

    def _linked(self, first: int) -> list[int]:
        """The parts that a chain of conditions joins to the first."""
        linked = [first]
        seen = {first}
        for part in linked:
            for condition in self._columns[part]:
                new = [other for other in self._rows[condition] if other not in seen]
                seen.update(new)
                linked += new
        return linked

    def _ray_programme(self, first: int, used: Sequence[int]) -> Programme:
        programme = Programme()
        programme.require("scale", 1, exactly=True)
        for part in used:
            programme.put("scale", part, 1)
            for condition, sign in self._columns[part].items():
                programme.put(condition, part, sign)
                programme.require(condition, 0, exactly=condition not in self._slack)
        programme.costs[first] = -1
        return programme

    def take(self, point: Mapping[int, int]) -> Fraction:
        """Take away as much of it as stays within the cone, and say how much that is."""
        sums: Counter[int] = Counter()
        for part, count in point.items():
            for condition, sign in self._columns[part].items():
                sums[condition] += sign * count
        used = {condition: total for condition, total in sums.items() if total}
        limits = [self.amounts[part] / count for part, count in point.items()]
        limits += [self._slack[condition] / total for condition, total in used.items()]
        weight = min(limits)
        for condition, total in used.items():
            self._slack[condition] -= weight * total
            if not self._slack[condition]:
                del self._slack[condition]
        for part, count in point.items():
            self.amounts[part] -= weight * count
            if not self.amounts[part]:
                del self.amounts[part]
                for condition in self._columns[part]:
                    del self._rows[condition][part]
        return weight


# The code of one pattern


def _with_code(point: Mapping[_Part, int], size: Fraction) -> _Pattern:
    """The pattern for a point. Its pieces are cut finer until every pool has its XORs."""
    for finer in range(1, FINEST + 1):
        counts = {part: count * finer for part, count in point.items()}
        if sum(counts.values()) > MOST_PIECES:
            break
        pieces, contents = _fill(counts)
        sends = _sends(contents, counts)
        if sends is not None:
            return _Pattern(pieces, _without_waste(sends, pieces), size / finer)
    raise Unsolved("no small code was found for a pool")


def _fill(counts: Mapping[_Part, int]) -> tuple[list[Demand], dict[Pooled, list[PieceSet]]]:
    """A pattern's pieces, and what each pool has of them: single ones, or XORs."""
    pieces: list[Demand] = []
    entering: dict[_XorInput, list[PieceSet]] = defaultdict(list)
    contents: dict[Pooled, list[PieceSet]] = defaultdict(list)
    # An XOR has fewer holders than its terms, which therefore come first.
    for path in sorted(_paths(counts), key=lambda path: -path.source.holders.bit_count()):
        for _ in range(counts[path]):
            xor = 0
            if isinstance(path.source, Demand):
                xor = 1 << len(pieces)
                pieces.append(path.source)
            else:
                for wanters in path.source.wanter_sets:
                    if terms := entering[_XorInput(path.source, wanters)]:
                        xor ^= terms.pop()
            for stop in path.stops:
                if isinstance(stop, Pooled):
                    contents[stop].append(xor)
                else:
                    entering[stop].append(xor)
    return pieces, contents


def _sends(
    contents: Mapping[Pooled, Sequence[PieceSet]], counts: Mapping[_Part, int]
) -> list[_PatternSend] | None:
    """The messages of every pool, or None if one of them has no code at this size."""
    sends = []
    for receivers in sorted({pooled.receivers for pooled in contents}):
        xors: list[PieceSet] = []
        holders: list[ServerSet] = []
        for pooled, own in contents.items():
            if pooled.receivers == receivers:
                xors += own
                holders += [pooled.holders] * len(own)
        senders = []
        for sent, count in counts.items():
            if isinstance(sent, Sent) and sent.receivers == receivers:
                senders += [sent.sender] * count
        senders.sort()
        code = pool_code(holders, senders, receivers)
        if code is None:
            return None
        for sender, chosen in zip(senders, code, strict=True):
            pieces = 0
            for number in members(chosen):
                pieces ^= xors[number]
            sends.append(_PatternSend(sender, receivers, pieces))
    return sends


def _without_waste(sends: Sequence[_PatternSend], pieces: Sequence[Demand]) -> list[_PatternSend]:
    """Address each message only to those who use it for a piece that they want."""
    receivers = [0] * len(sends)
    for k in members(union(demand.wanters for demand in pieces)):
        lacked = set_of(n for n, demand in enumerate(pieces) if not has(demand.holders, k))
        heard = {}
        for number, send in enumerate(sends):
            if has(send.receivers, k):
                heard[number] = send.pieces & lacked
        wanted = [1 << n for n, demand in enumerate(pieces) if has(demand.wanters, k)]
        for number in messages_used(heard, wanted):
            receivers[number] |= 1 << k
    return [send._replace(receivers=to) for send, to in zip(sends, receivers, strict=True) if to]
