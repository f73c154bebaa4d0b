"""The best one-shot XOR shuffle, as a linear programme.

A need (k, A) is what reducer k lacks of the input that the servers A all map. It is met in
the group A + k, by a message from any member of A to all the others; or it is passed down to
A − j, as if j had not mapped it:

    input mapped by {a,b,c} ──► need (k, abc) ──► messages a→bck, b→ack, c→abk
                                    │ down
    input mapped by {a,b} ────► need (k, ab) ───► messages a→bk, b→ak
                                    │ down
                                need (k, a) ────► message a→k

One message meets a need of each receiver at once, up to its own size. Passing down keeps the
programme at K·2ᴷ rows, with no column for each pair of a placement and a message.

Columns: ("map", holding, T), ("reduce", k), ("down", k, A, j) and ("send", i, receivers).
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence

from design.planner.linear import Amount, Programme
from design.planner.sets import Servers, members, subsets
from design.planner.workload import Holding

Need = tuple[int, Servers]
Send = tuple[int, Servers]
#: A reducer, a set of mappers, a column, and how much it lacks of their input for each unit of it.
Lack = tuple[int, Servers, Hashable, Amount]
#: Each holding's share of the input, and the sets of servers that may map it.
Options = Mapping[Holding, tuple[Amount, Collection[Servers]]]


def count_needs(placed: Iterable[Servers], reducers: Servers, most: int) -> int:
    """The rows of the programme for these sets of mappers, or any number above `most`."""
    seen: set[Servers] = set()
    count = 0
    for mappers in placed:
        if 1 << mappers.bit_count() > most + 1:
            return most + 1
        for subset in subsets(mappers) if mappers not in seen else ():
            if subset not in seen:
                seen.add(subset)
                count += (reducers & ~subset).bit_count()
        if count > most:
            break
    return count


def choosing_mappers(holdings: Options, shares: Sequence[Amount]) -> tuple[Programme, list[Lack]]:
    """A programme in which each server's share of the functions is fixed."""
    programme, lacks = Programme(), list[Lack]()
    reducers = [(k, share) for k, share in enumerate(shares) if share]
    for holding, (size, options) in holdings.items():
        programme.require(("input", holding), size, exactly=True)
        for mappers in options:
            column = ("map", holding, mappers)
            programme.put(("input", holding), column, 1)
            lacks += [(k, mappers, column, share) for k, share in reducers if not mappers >> k & 1]
    return programme, lacks


def choosing_shares(
    placement: Mapping[Servers, Amount], given: Sequence[Amount | None]
) -> tuple[Programme, list[Lack]]:
    """A programme in which the placement is fixed, and those shares that are given."""
    programme, lacks = Programme(), list[Lack]()
    share_out(programme, given)
    for k in (k for k, share in enumerate(given) if share != 0):
        lacks += [(k, on, ("reduce", k), size) for on, size in placement.items() if not on >> k & 1]
    return programme, lacks


def share_out(programme: Programme, given: Sequence[Amount | None]) -> None:
    """Add a column for each server's share of the functions."""
    programme.require("functions", 1, exactly=True)
    for k, share in enumerate(given):
        programme.put("functions", ("reduce", k), 1)
        if share is not None:
            programme.ranges["reduce", k] = (share, share)


def meet(programme: Programme, lacks: Sequence[Lack]) -> list[Send]:
    """Add the needs, and the columns that meet them. The messages have no cost yet."""
    for k, mappers, column, amount in lacks:
        programme.put(("need", k, mappers), column, -amount)
    needs = {(k, mappers) for k, mappers, _, _ in lacks}
    for k, holders in sorted(_pass_down(needs)):
        for j in members(holders) if holders.bit_count() > 1 else ():
            programme.put(("need", k, holders), ("down", k, holders, j), 1)
            programme.put(("need", k, holders ^ 1 << j), ("down", k, holders, j), -1)
    sends = list(_sends(needs))
    for sender, receivers in sends:
        group = receivers | 1 << sender
        for k in members(receivers):
            programme.put(("need", k, group ^ 1 << k), ("send", sender, receivers), 1)
    return sends


def _pass_down(needs: set[Need]) -> set[Need]:
    """Add every need that these can be passed down to."""
    waiting = list(needs)
    while waiting:
        k, holders = waiting.pop()
        for j in members(holders):
            if (lower := holders ^ 1 << j) and (k, lower) not in needs:
                needs.add((k, lower))
                waiting.append((k, lower))
    return needs


def _sends(needs: set[Need]) -> Iterator[Send]:
    """The messages for which every receiver has a need. A smaller group does for the others."""
    for group in sorted({holders | 1 << k for k, holders in needs}):
        idle = [k for k in members(group) if (k, group ^ 1 << k) not in needs]
        if len(idle) < 2:
            yield from ((sender, group ^ 1 << sender) for sender in idle or members(group))
