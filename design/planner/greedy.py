"""A good shuffle for a placement of any size: send the XORs with the most receivers first."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from design.plan import Message
from design.planner.lanes import Functions, Lane, Multicasts
from design.planner.sets import lowest, members
from design.planner.workload import Stretch

#: Values are cut in units that up to twelve senders can share evenly.
GRAIN = 27_720
SENDERS_TRIED = 3
SAMPLE = 200
#: Groups so large that only this share of a sample can have one are not worth a pass of their own.
RARE = 0.12

#: A reducer, and the number of the set of mappers whose input it lacks.
Lack = tuple[int, int]


class Group(NamedTuple):
    """Each receiver maps what the others lack, and the sender maps it all."""

    sender: int
    lacks: list[Lack]


def greedy_messages(
    names: Sequence[str],
    batches: Sequence[Stretch],
    functions: Functions,
    rates: Sequence[float] | None = None,
) -> tuple[Message, ...]:
    """Senders take turns in proportion to their rates."""
    multicasts = Multicasts([Stretch(size * GRAIN, on) for size, on in batches], functions)
    _Coder(multicasts, rates or [1.0] * len(names)).fill()
    return multicasts.messages(names)


class _Coder:
    """Sets of mappers are numbered, so that one AND finds all that some servers map in common."""

    def __init__(self, multicasts: Multicasts, rates: Sequence[float]) -> None:
        self._multicasts, self._rates = multicasts, rates
        # Input with few mappers has few other chances, so it gets the low numbers and goes first.
        self._sets = sorted(multicasts.placement, key=int.bit_count)
        self._maps = [0] * len(rates)
        self._left: dict[Lack, int] = {}
        self._stocks: dict[Lack, Lane] = {}
        # A server that reduces nothing can be no receiver, so it is the first choice to send.
        total = sum(batch.size for batch in multicasts.batches) * sum(
            map(len, multicasts.functions)
        )
        self._busy = [total / min(rates) * bool(own) for own in multicasts.functions]
        reducers = [(k, len(own)) for k, own in enumerate(multicasts.functions) if own]
        for number, mappers in enumerate(self._sets):
            size = sum(multicasts.batches[b].size for b in multicasts.placement[mappers])
            for k in members(mappers):
                self._maps[k] |= 1 << number
            self._left.update({(k, number): size * n for k, n in reducers if not mappers >> k & 1})
        self._lacks = [0] * len(rates)
        for k, _ in reducers:
            self._lacks[k] = (1 << len(self._sets)) - 1 ^ self._maps[k]

    def fill(self) -> None:
        """A lack waits until no larger group than its best is left to serve."""
        lacks = list(self._left)
        sample = lacks[:: len(lacks) // SAMPLE + 1]
        gains = sorted(len(self._best(lack).lacks) for lack in sample)
        most = gains[int(len(gains) * (1 - RARE))] if gains else 0
        waiting: dict[int, list[Lack]] = defaultdict(list, {most: lacks})
        for gain in range(most, 0, -1):
            for lack in waiting.pop(gain, ()):
                while self._left[lack]:
                    group = self._best(lack, gain)
                    if len(group.lacks) < gain:
                        waiting[len(group.lacks)].append(lack)
                        break
                    self._serve(group)

    def _best(self, lack: Lack, enough: int | None = None) -> Group:
        """Try a few senders. Admit each other mapper that leaves all something to receive."""
        maps, lacks = self._maps, self._lacks
        mappers = sorted(members(self._sets[lack[1]]), key=self._busy.__getitem__)
        best: tuple[int, list[int], list[int]] = mappers[0], [], []
        for turn, sender in enumerate(mappers[:SENDERS_TRIED]):
            if len(best[1]) + 1 >= (enough or len(mappers)):
                break
            common = maps[lack[0]] & maps[sender]
            admitted: list[int] = []
            choices: list[int] = []
            for j in mappers[turn + 1 :] + mappers[:turn]:
                if (own := lacks[j] & common) and all(map(maps[j].__and__, choices)):
                    admitted.append(j)
                    choices = [*map(maps[j].__and__, choices), own]
                    common &= maps[j]
            if len(admitted) > len(best[1]):
                best = sender, admitted, choices
        return Group(best[0], [lack, *zip(best[1], map(lowest, best[2]), strict=True)])

    def _serve(self, group: Group) -> None:
        lacks, senders, multicasts = group.lacks, [group.sender], self._multicasts
        if own := self._lacked_by_sender(group):
            lacks = [*lacks, (group.sender, lowest(own))]
            senders = [k for k, _ in lacks]
        everyone = sum([1 << k for k, _ in lacks]) | 1 << group.sender
        length, ways = min(map(self._left.__getitem__, lacks)), len(senders) - bool(own)
        for lack in lacks:
            k, number = lack
            stock = self._stocks.pop(lack, None) or multicasts.lacked(k, self._sets[number])
            for turn, i in enumerate([i for i in senders if i != k] if own else senders):
                lane = multicasts.lane(i, everyone ^ 1 << i, k)
                multicasts.move(stock, lane, (length + turn) // ways)
            self._left[lack] -= length
            if stock:
                self._stocks[lack] = stock
            else:
                self._lacks[k] ^= 1 << number
        for i in senders:
            self._busy[i] += length / ways / self._rates[i]

    def _lacked_by_sender(self, group: Group) -> int:
        """If no larger group could serve them, the members had better all send to each other."""
        if self._sets[group.lacks[0][1]].bit_count() != len(group.lacks):
            return 0
        own = self._lacks[group.sender]
        for k, _ in group.lacks:
            own &= self._maps[k]
        return own
