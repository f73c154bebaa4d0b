"""Sets of servers as the bits of an integer, which are quick to combine and to look up.

1 << k      server k alone                a & ~b       a without b
a | b       union                         a ^ b        the same, if b is a part of a
a & b       intersection                  not a & ~b   whether a lies within b
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache, reduce
from operator import or_

ServerSet = int


def set_of(servers: Iterable[int]) -> ServerSet:
    return sum(1 << server for server in set(servers))


def nonzero(amounts: Iterable[float]) -> ServerSet:
    """The servers whose entry is not 0."""
    return set_of(server for server, amount in enumerate(amounts) if amount)


def union(sets: Iterable[ServerSet]) -> ServerSet:
    return reduce(or_, sets, 0)


@lru_cache(maxsize=1 << 16)
def members(servers: ServerSet) -> tuple[int, ...]:
    found = []
    while servers:
        found.append(lowest(servers))
        servers &= servers - 1
    return tuple(found)


def has(servers: ServerSet, server: int) -> bool:
    return bool(servers >> server & 1)


def singles(servers: ServerSet) -> list[ServerSet]:
    """Each member, as a set of its own."""
    return [1 << k for k in members(servers)]


def lowest(servers: ServerSet) -> int:
    return (servers & -servers).bit_length() - 1


def subsets(servers: ServerSet) -> Iterator[ServerSet]:
    """Every subset but the empty one."""
    subset = servers
    while subset:
        yield subset
        subset = (subset - 1) & servers


def halves(servers: ServerSet) -> Iterator[tuple[ServerSet, ServerSet]]:
    """Every way to split the set in two, once."""
    all_but_one = servers & (servers - 1)
    for some in subsets(all_but_one):
        yield some, servers ^ some
