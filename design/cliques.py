"""Group wanted terms into cliques, in which each receiver holds all the terms but its own.

One XOR serves a clique. A set of servers is a mask here, with a bit for each server.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from msgspec import Struct

from design.plan import Term

# Partners are sought among this many wants at a time, so that the time stays linear.
_WINDOW = 16_384
#: The mask with every bit set.
EVERYONE = -1


class Want(Struct, gc=False):
    """A term, the one server that wants it, and those that hold it."""

    receiver: int
    holders: int
    term: Term


def bits(mask: int) -> Iterator[int]:
    """The set bits of a mask, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest
        mask ^= lowest


def cliques(wants: Iterable[Want]) -> list[list[Want]]:
    """Cover the wants with few cliques. Wants that come early are put with others that do.

    Wants whose receiver and holders make up the same set are always a clique, and in a symmetric
    placement those are the best. A want that is left alone then joins a clique where it can.
    """
    by_set: dict[int, dict[int, list[Want]]] = defaultdict(lambda: defaultdict(list))
    receivers = 0
    for want in wants:
        by_set[want.holders | want.receiver][want.receiver].append(want)
        receivers |= want.receiver
    done: list[list[Want]] = []
    short: list[list[Want]] = []
    for servers, by_receiver in by_set.items():
        for row in zip_longest(*by_receiver.values()):
            clique = [want for want in row if want]
            if len(clique) < (servers & receivers).bit_count():
                short.append(clique)
            else:
                done.append(clique)
    for start in range(0, len(short), _WINDOW):
        done += _merged(short[start : start + _WINDOW])
    return done


def _merged(short: list[list[Want]]) -> Iterator[list[Want]]:
    alone = _Unpaired([clique[0] for clique in short if len(clique) == 1])
    for clique in short:
        if len(clique) > 1:
            yield alone.fill(clique)
    while alone.free:
        yield alone.fill([alone.take(alone.free)])


class _Unpaired:
    """Wants with no partner yet. A set of them is a mask too, with a bit for each want."""

    def __init__(self, wants: list[Want]) -> None:
        self.wants = wants
        self.free = (1 << len(wants)) - 1
        self.wanted_by: dict[int, int] = defaultdict(int)
        self.held_by: dict[int, int] = defaultdict(int)
        for i, want in enumerate(wants):
            self.wanted_by[want.receiver] |= 1 << i
            for holder in bits(want.holders):
                self.held_by[holder] |= 1 << i
        self.receivers = sum(self.wanted_by)

    def take(self, among: int) -> Want:
        first = among & -among
        self.free ^= first
        return self.wants[first.bit_length() - 1]

    def fill(self, clique: list[Want]) -> list[Want]:
        """Add wants until none fits, first those that leave a server able to send the XOR."""
        hold_all = EVERYONE
        fitting = self.free
        # The clique grows as it is read.
        for i, want in enumerate(clique, 1):
            hold_all &= want.holders
            fitting &= self.held_by[want.receiver]
            if i == len(clique) and (found := self._best(fitting, hold_all)):
                clique.append(self.take(found))
        return clique

    def _best(self, fitting: int, hold_all: int) -> int:
        wanted = 0
        for receiver in bits(hold_all & self.receivers):
            wanted |= self.wanted_by[receiver]
        best = wanted & fitting
        # Keeping a holder keeps it as a sender or a further member. Senders come first.
        for holder in (*bits(hold_all & ~self.receivers), *bits(hold_all & self.receivers)):
            if best & self.held_by[holder]:
                best &= self.held_by[holder]
        return best
