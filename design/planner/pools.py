"""The best shuffle by pools, as a linear programme.

Each set of receivers has a pool of pieces, and all of them decode the whole pool, wanted or not.
Each server sends XORs of the pieces that it holds. Suitable XORs exist exactly when every set of
servers that leaves out a receiver sends at least as much as only that set holds:

    a holds x, y     c wants x, has y     a sends x ⊕ y     c gets x, and so z
    b holds x, z     d wants y, has z     b sends x ⊕ z     d gets x, and so y

A piece of a pool may itself be the XOR of two, if those who want either hold the other. Nobody
then has to decode the two apart. A one-shot message is such a piece, in a pool with one sender.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from design.planner.linear import Programme
from design.planner.problem import Problem
from design.planner.programme import Lack, Need, Passed, ProgrammeLabel, TooLarge, passes
from design.planner.sets import ServerSet, halves, members, singles, subsets

#: Any problem of six servers has fewer, and so does a larger one with few reducers or copies.
MOST_ENTRIES = 100_000
#: What a byte sent costs, beside the costs that only break ties.
LOAD_FIRST = 10**6


class Merged(ProgrammeLabel, frozen=True):
    """A column: XORs with a term for each block of wanters. It is a need of them all."""

    blocks: tuple[ServerSet, ...]
    holders: ServerSet

    @property
    def product(self) -> Need:
        return Need(sum(self.blocks), self.holders)

    def needs(self) -> list[Need]:
        group = sum(self.blocks) | self.holders
        return [Need(block, group ^ block) for block in self.blocks]


class Pooled(ProgrammeLabel, frozen=True):
    """A column: how much of the pool of these receivers has these holders."""

    receivers: ServerSet
    holders: ServerSet

    @property
    def need(self) -> Need:
        return Need(self.receivers & ~self.holders, self.holders)


class Sent(ProgrammeLabel, frozen=True):
    """A column: how much a server sends of the pool of these receivers."""

    receivers: ServerSet
    sender: int


def programme_for(problem: Problem) -> Programme:
    """Raises TooLarge past `MOST_ENTRIES`. What a solution sends is its `Sent` columns."""
    programme = Programme()
    _meet(programme, problem.lacks(programme), problem.reducing, MOST_ENTRIES)
    # Ties go to few receivers and few detours. That also keeps needs from going in circles.
    for column in programme.columns:
        if isinstance(column, Sent):
            programme.costs[column] = LOAD_FIRST + 8 * column.receivers.bit_count()
        elif isinstance(column, Passed | Merged):
            programme.costs[column] = 1
    return programme


def _meet(programme: Programme, lacks: Sequence[Lack], reducing: ServerSet, most: int) -> None:
    held = _held({lack.need.holders for lack in lacks}, most >> reducing.bit_count())
    entries = 0
    for receivers in subsets(reducing):
        pool = [Pooled(receivers, holders) for holders in held if receivers & ~holders]
        for pooled in pool:
            programme.put(pooled.need, pooled, 1)
        for senders in unions((pooled.holders for pooled in pool), receivers, most - entries):
            row = ("enough", receivers, senders)
            for k in members(senders):
                programme.put(row, Sent(receivers, k), 1)
            only_theirs = [pooled for pooled in pool if not pooled.holders & ~senders]
            for pooled in only_theirs:
                programme.put(row, pooled, -1)
            entries += len(only_theirs) + senders.bit_count()
            if entries > most:
                raise TooLarge
    for lack in lacks:
        programme.put(lack.need, lack.column, -lack.amount)
    for holders in held:
        for wanters in subsets(reducing & ~holders):
            _lead_on(programme, Need(wanters, holders), reducing, held)


def _held(placed: Iterable[ServerSet], most: int) -> list[ServerSet]:
    """The sets of servers that map something in common."""
    held: set[ServerSet] = set()
    for mappers in placed:
        for holders in subsets(mappers):
            held.add(holders)
            if len(held) > most:
                raise TooLarge
    return sorted(held)


def _lead_on(
    programme: Programme, need: Need, reducing: ServerSet, held: Collection[ServerSet]
) -> None:
    """Add the columns that turn this need into others, and those that merge two into it."""
    for passed in (*passes(need), *_widenings(need, reducing)):
        passed.add_to(programme)
    for blocks in halves(need.wanters):
        merged = Merged(blocks, need.holders)
        if all(part.holders in held for part in merged.needs()):
            programme.put(need, merged, -1)
            for part in merged.needs():
                programme.put(part, merged, 1)


def _widenings(need: Need, reducing: ServerSet) -> Iterator[Passed]:
    """A need is also met if one more server gets it."""
    for other in singles(reducing & ~need.wanters & ~need.holders):
        yield Passed(need, (Need(need.wanters | other, need.holders),))


def unions(sets: Iterable[ServerSet], receivers: ServerSet, most: float) -> list[ServerSet]:
    """The unions of sets that leave out a receiver. Those that fall into two parts add nothing."""
    parts = [servers for servers in sets if receivers & ~servers]
    found = list(parts)
    seen = set(parts)
    for union in found:
        new = {union | part for part in parts if union & part} - seen
        seen |= new
        found += [servers for servers in new if receivers & ~servers]
        if len(found) > most:
            raise TooLarge
    return sorted(found)
