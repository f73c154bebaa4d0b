"""Shuffles by pools, in which a receiver may combine several messages.

Each set of receivers has a pool of pieces, and all of them decode the whole pool, wanted or not.
Each server sends XORs of the pieces that it holds. Suitable XORs exist exactly when every set of
servers that leaves out a receiver sends at least as much as only that set holds:

    a holds x, y     c wants x, has y     a sends x ⊕ y     c gets x, and so z
    b holds x, z     d wants y, has z     b sends x ⊕ z     d gets x, and so y

A piece of a pool may itself be the XOR of two, if those who want either hold the other. Nobody
then has to decode the two apart. A one-shot message is such a piece, in a pool with one sender.

`pools_programme` finds how much is in each pool, and `pool_code` the XORs for one pool.
"""

import random
from collections.abc import Collection, Iterable, Mapping, Sequence

from design.planner.bitsets import ServerSet, halves, has, members, set_of, singles, subsets
from design.planner.linear import Programme, ProgrammeLabel, TooLarge
from design.planner.one_shot import Demand, DemandSource, Substitution, add_placement, substitutions
from design.planner.placement import Problem

#: Any problem of six servers has fewer, and so does a larger one with few reducers or copies.
MOST_ENTRIES = 100_000
#: The cost of sending, beside which the other costs only break ties.
LOAD_FIRST = 10**6
#: Orders in which the search for a pool's XORs takes the messages.
TRIES = 8

#: A set of pieces is the bits of an integer, as a set of servers is.
PieceSet = int


class Merged(ProgrammeLabel, frozen=True):
    """A column: XORs with a term for each set of wanters. All of them then need that `result`."""

    wanter_sets: tuple[ServerSet, ...]
    holders: ServerSet

    @property
    def result(self) -> Demand:
        return Demand(sum(self.wanter_sets), self.holders)

    def demands(self) -> list[Demand]:
        group = sum(self.wanter_sets) | self.holders
        return [Demand(wanters, group ^ wanters) for wanters in self.wanter_sets]


class Pooled(ProgrammeLabel, frozen=True):
    """A column: how much of the pool of these receivers has these holders."""

    receivers: ServerSet
    holders: ServerSet

    @property
    def demand(self) -> Demand:
        return Demand(self.receivers & ~self.holders, self.holders)


class Sent(ProgrammeLabel, frozen=True):
    """A column: how much a server sends of the pool of these receivers."""

    receivers: ServerSet
    sender: int


def pools_programme(problem: Problem) -> Programme:
    """A solution's load is the sum of its `Sent` columns. Raises TooLarge past `MOST_ENTRIES`."""
    programme = Programme()
    sources = add_placement(programme, problem)
    reducing = problem.reducing
    held = _held(sources, most=MOST_ENTRIES // 2 ** reducing.bit_count())
    _add_pools(programme, reducing, held)
    for source in sources:
        programme.put(source.demand, source.column, -source.amount)
    for holders in held:
        for wanters in subsets(reducing & ~holders):
            _add_conversions(programme, Demand(wanters, holders), reducing, held)
    # Ties go to few receivers and few conversions. That also keeps demands from going in circles.
    for column in programme.columns:
        if isinstance(column, Sent):
            programme.costs[column] = LOAD_FIRST + 8 * column.receivers.bit_count()
        elif isinstance(column, Substitution | Merged):
            programme.costs[column] = 1
    return programme


def _add_pools(programme: Programme, reducing: ServerSet, held: Sequence[ServerSet]) -> None:
    """A pool meets demands, and each set of senders sends at least what it alone holds of it."""
    entries_left = MOST_ENTRIES
    for receivers in subsets(reducing):
        pool = [Pooled(receivers, holders) for holders in held if receivers & ~holders]
        for pooled in pool:
            programme.put(pooled.demand, pooled, 1)
        for senders in unions([pooled.holders for pooled in pool], receivers, entries_left):
            row = ("enough", receivers, senders)
            for k in members(senders):
                programme.put(row, Sent(receivers, k), 1)
            only_theirs = [pooled for pooled in pool if not pooled.holders & ~senders]
            for pooled in only_theirs:
                programme.put(row, pooled, -1)
            entries_left -= len(only_theirs) + senders.bit_count()
            if entries_left < 0:
                raise TooLarge


def _held(sources: Sequence[DemandSource], most: int) -> list[ServerSet]:
    """The sets of servers that map something in common."""
    held: set[ServerSet] = set()
    for mappers in {source.demand.holders for source in sources}:
        for holders in subsets(mappers):
            held.add(holders)
            if len(held) > most:
                raise TooLarge
    return sorted(held)


def _add_conversions(
    programme: Programme, demand: Demand, reducing: ServerSet, held: Collection[ServerSet]
) -> None:
    """Add the columns that turn this demand into others, and those that merge two into it."""
    for substitution in substitutions(demand):
        substitution.add_to(programme)
    for other in singles(reducing & ~demand.wanters & ~demand.holders):
        # It does no harm if one more gets it.
        wider = Demand(demand.wanters | other, demand.holders)
        Substitution(demand, (wider,)).add_to(programme)
    for wanter_sets in halves(demand.wanters):
        merged = Merged(wanter_sets, demand.holders)
        if all(part.holders in held for part in merged.demands()):
            programme.put(demand, merged, -1)
            for part in merged.demands():
                programme.put(part, merged, 1)


def unions(sets: Iterable[ServerSet], receivers: ServerSet, most: float) -> list[ServerSet]:
    """The unions of these sets that leave out a receiver. A union of disjoint sets adds nothing."""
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


# The XORs for a small pool: which pieces go in each message, so that every receiver decodes all.
#
# Each receiver alone could be served by plain pieces, one in each message that it is matched with.
# One by one, a message's plain pieces are then replaced by a single XOR that keeps every receiver's
# messages independent, as Jaggi, Sanders and others build multicast network codes. Over one bit
# such an XOR may be lacking. The caller then cuts the pieces finer, which acts as a larger field.


class _ParityChecks:
    """For each message that it uses, a parity check: a set of pieces that it lacks.

    A message's check shares an odd number of pieces with that message, and an even number with each
    other one. While such checks exist, the messages are independent and it can decode.
    """

    def __init__(self, lacked: Sequence[int], sendable: Sequence[PieceSet]) -> None:
        self.checks = {message: 1 << piece for message, piece in _matched(lacked, sendable).items()}

    def replace(self, message: int, xor: PieceSet) -> None:
        if (own := self.checks.get(message)) is not None:
            for other, check in self.checks.items():
                if other != message and (check & xor).bit_count() % 2:
                    self.checks[other] = check ^ own


def pool_code(
    holders: Sequence[ServerSet], senders: Sequence[int], receivers: ServerSet
) -> list[PieceSet] | None:
    """An XOR for each of the senders, of pieces that have these holders. None if none was found."""
    sendable = []
    for sender in senders:
        sendable.append(set_of(piece for piece, on in enumerate(holders) if has(on, sender)))
    lacked = []
    for receiver in members(receivers):
        lacked.append([piece for piece, on in enumerate(holders) if not has(on, receiver)])
    order = random.Random(0)
    for _ in range(TRIES):
        listening = [_ParityChecks(pieces, sendable) for pieces in lacked]
        turns = order.sample(range(len(senders)), len(senders))
        if (xors := _replace_all(listening, sendable, turns)) is not None:
            return xors
        for pieces in lacked:
            order.shuffle(pieces)
    return None


def _replace_all(
    receivers: Sequence[_ParityChecks], sendable: Sequence[PieceSet], turns: Sequence[int]
) -> list[PieceSet] | None:
    """An XOR for each message. One that has none waits, as each replacement changes the checks."""
    xors = [0] * len(sendable)
    while turns:
        waiting = []
        for message in turns:
            checks = [one.checks[message] for one in receivers if message in one.checks]
            xor = _passing(checks, sendable[message])
            if xor is None:
                waiting.append(message)
                continue
            xors[message] = xor
            for receiver in receivers:
                receiver.replace(message, xor)
        if len(waiting) == len(turns):
            return None
        turns = waiting
    return xors


def _passing(checks: Sequence[PieceSet], sendable: PieceSet) -> PieceSet | None:
    """The fewest of these pieces that share an odd number with every check."""
    # For each set of checks, a piece whose addition flips just those.
    flips: dict[int, int] = {}
    for piece in members(sendable):
        flipped = set_of(number for number, check in enumerate(checks) if has(check, piece))
        flips.setdefault(flipped, piece)
    all_substitutions = (1 << len(checks)) - 1
    # A breadth-first search. For each set of checks, the shortest XOR that passes just those.
    xors = {0: 0}
    queue = [0]
    for substitution in queue:
        if substitution == all_substitutions:
            return xors[substitution]
        for flipped, piece in flips.items():
            if substitution ^ flipped not in xors:
                xors[substitution ^ flipped] = xors[substitution] ^ (1 << piece)
                queue.append(substitution ^ flipped)
    return None


def _matched(lacked: Sequence[int], sendable: Sequence[PieceSet]) -> dict[int, int]:
    """Match each piece with a message of its own. The pool's condition is Hall's, so that works."""
    piece_in: dict[int, int] = {}
    message_of: dict[int, int] = {}
    for new in lacked:
        message: int | None
        message, reached_by = _free_message(new, sendable, piece_in)
        while message is not None:
            piece = reached_by[message]
            piece_in[message] = piece
            freed = message_of.get(piece)
            message_of[piece] = message
            message = freed
    return piece_in


def _free_message(
    new: int, sendable: Sequence[PieceSet], piece_in: dict[int, int]
) -> tuple[int, dict[int, int]]:
    """The end of an augmenting path, and for each message on it the piece that is to move in."""
    reached_by: dict[int, int] = {}
    queue = [new]
    for piece in queue:
        for message, pieces in enumerate(sendable):
            if message not in reached_by and has(pieces, piece):
                reached_by[message] = piece
                if message not in piece_in:
                    return message, reached_by
                queue.append(piece_in[message])
    raise AssertionError("the senders of a pool send too little")


def messages_used(heard: Mapping[int, PieceSet], wanted: Iterable[PieceSet]) -> tuple[int, ...]:
    """The numbers of the messages whose XORs give the wanted pieces, by Gaussian elimination."""
    #: By its highest piece: an XOR, and the set of messages that it is made of.
    rows: dict[int, tuple[PieceSet, int]] = {}

    def eliminate(pieces: PieceSet, messages: int) -> tuple[PieceSet, int]:
        while pieces.bit_length() in rows:
            other_pieces, other_messages = rows[pieces.bit_length()]
            pieces ^= other_pieces
            messages ^= other_messages
        return pieces, messages

    for number, xor in heard.items():
        pieces, messages = eliminate(xor, 1 << number)
        if pieces:
            rows[pieces.bit_length()] = pieces, messages
    used = 0
    for piece in wanted:
        left, messages = eliminate(piece, 0)
        assert not left, "a receiver cannot decode its pool"
        used |= messages
    return members(used)
