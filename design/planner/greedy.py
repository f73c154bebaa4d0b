"""A good shuffle for a placement of any size: send the XORs with the most receivers first."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from design.plan import Message
from design.planner.lanes import Functions, Lane, Multicasts
from design.planner.sets import lowest, members, set_of
from design.planner.workload import Stretch

#: Values are cut in units that up to twelve senders can share evenly.
GRAIN = 27_720
SENDERS_TRIED = 4
SAMPLE = 200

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
        self._busy = [0.0] * len(rates)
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
        most = max((len(self._best(lack).lacks) for lack in sample), default=0)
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
        mappers = sorted(members(self._sets[lack[1]]), key=self._busy.__getitem__)
        best = Group(mappers[0], [lack])
        # A mapper that lacks nothing can be no receiver, so nothing is lost if it sends.
        turns = sorted(range(len(mappers)), key=lambda turn: self._lacks[mappers[turn]] != 0)
        for turn in turns[:SENDERS_TRIED]:
            if len(best.lacks) >= (enough or len(mappers)):
                break
            others = self._partners(lack[0], mappers[turn], mappers[turn + 1 :] + mappers[:turn])
            if len(others) >= len(best.lacks):
                best = Group(mappers[turn], [lack, *others])
        return best

    def _partners(self, k: int, sender: int, candidates: Sequence[int]) -> list[Lack]:
        """Admit each candidate that leaves every member something to receive."""
        maps, lacks = self._maps, self._lacks
        common = maps[k] & maps[sender]
        admitted: list[int] = []
        choices: list[int] = []
        for j in candidates:
            if own := lacks[j] & common:
                kept = [choice & maps[j] for choice in choices]
                if all(kept):
                    admitted.append(j)
                    choices = [*kept, own]
                    common &= maps[j]
        return list(zip(admitted, map(lowest, choices), strict=True))

    def _serve(self, group: Group) -> None:
        lacks, senders = group.lacks, [group.sender]
        if own := self._lacked_by_sender(group):
            lacks = [*lacks, (group.sender, lowest(own))]
            senders = [k for k, _ in lacks]
        everyone = set_of([group.sender, *(k for k, _ in lacks)])
        length = min([self._left[lack] for lack in lacks])
        for k, number in lacks:
            stock = self._stocks.pop((k, number), None)
            stock = stock or self._multicasts.lacked(k, self._sets[number])
            others = [i for i in senders if i != k]
            for turn, i in enumerate(others):
                part = (length + turn) // len(others)
                self._multicasts.move(stock, self._multicasts.lane(i, everyone ^ 1 << i, k), part)
            self._left[k, number] -= length
            if stock:
                self._stocks[k, number] = stock
            else:
                self._lacks[k] ^= 1 << number
        for i in senders:
            self._busy[i] += length / len(group.lacks if own else senders) / self._rates[i]

    def _lacked_by_sender(self, group: Group) -> int:
        """If no larger group could serve them, the members had better all send to each other."""
        if self._sets[group.lacks[0][1]].bit_count() != len(group.lacks):
            return 0
        own = self._lacks[group.sender]
        for k, _ in group.lacks:
            own &= self._maps[k]
        return own
