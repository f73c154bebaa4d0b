"""Check prices that show that no one-shot XOR plan has a lower load, in exact arithmetic.

In a one-shot plan a sender XORs pieces that it has mapped, and each receiver gets its piece from
that one message, by cancelling pieces that it has mapped itself.

There is a price p(B, T) ≥ 0 on each byte that the reducers B all lack of input that exactly the
servers T map. A price that is not listed is 0. Suppose that

1. more mappers never raise a price: p(B, T) ≤ p(B, T − j);
2. reducers pay no more together than apart: p(B + C, T) ≤ p(B, T) + p(C, T); and
3. in any group G, for disjoint blocks B that leave out a sender, the p(B, G − B) come to at most 1.

A term that a message within G gives to B is of input that all of G − B map. So a byte sent delivers
bytes worth at most 1, and the load is at least the worth of all that reducers lack.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations

from design.plan import Plan
from verify.kernel.numbers import Names, Rejected, common_denominator, number

#: The most servers in a group that has a price for several reducers.
MOST_IN_GROUP = 12

#: As in the file: one reducer or several, the mappers, and the price.
PriceEntry = tuple[str | Names, Names, str]


class Prices:
    """Prices that have been checked."""

    def __init__(self, plan: Plan, entries: Sequence[PriceEntry]) -> None:
        everyone = frozenset(server.name for server in plan.servers)
        self._functions = Counter(map(frozenset, plan.reducers))
        amounts = {text: number(text) for text in {text for _, _, text in entries}}
        #: Prices are kept as whole numbers of this fraction of 1.
        self._unit = common_denominator(amounts.values())
        whole = {text: int(amount * self._unit) for text, amount in amounts.items()}
        self._prices: dict[tuple[Names, Names], int] = {}
        for wanting, mappers, text in entries:
            wanters = frozenset([wanting]) if isinstance(wanting, str) else wanting
            apart = wanters and mappers and wanters.isdisjoint(mappers)
            if not apart or not wanters | mappers <= everyone or (wanters, mappers) in self._prices:
                raise Rejected(f"it cannot have that price for {_lack(wanters, mappers)}")
            if len(wanters) > 1 and len(wanters | mappers) > MOST_IN_GROUP:
                raise Rejected(f"a price for several reducers is for up to {MOST_IN_GROUP} servers")
            self._prices[wanters, mappers] = whole[text]
        self._check_each()
        self._check_messages()

    @property
    def work(self) -> int:
        """Steps that `worth` takes."""
        return len(self._functions)

    def worth(self, mappers: Names) -> Fraction:
        """The bound on L if these servers, and no others, mapped all of the input."""
        total = 0
        for reducers, count in self._functions.items():
            total += count * self._prices.get((reducers - mappers, mappers), 0)
        return Fraction(total, self._unit * self._functions.total())

    def _check_each(self) -> None:
        known = self._prices.get
        for (wanters, mappers), price in self._prices.items():
            for j in sorted(mappers) if len(mappers) > 1 else ():
                if price > known((wanters, mappers - {j}), 0):
                    what = _lack(wanters, mappers)
                    raise Rejected(f"the price of {what} is higher than without {j!r}")
            for size in range(1, len(wanters) // 2 + 1):
                for some in map(frozenset, combinations(wanters, size)):
                    if price > known((some, mappers), 0) + known((wanters - some, mappers), 0):
                        what = _lack(wanters, mappers)
                        raise Rejected(f"the price of {what} is higher than for them apart")

    def _check_messages(self) -> None:
        groups: dict[Names, dict[Names, int]] = defaultdict(dict)
        for (wanters, mappers), price in self._prices.items():
            groups[wanters | mappers][wanters] = price
        for group, blocks in groups.items():
            dearest = _dearest_messages(group, blocks)
            sender = max(sorted(group), key=dearest.__getitem__)
            if dearest[sender] > self._unit:
                worth = Fraction(dearest[sender], self._unit)
                receivers = sorted(group - {sender})
                raise Rejected(f"a byte from {sender!r} to {receivers} would be worth {worth}")


def _dearest_messages(group: Names, blocks: Mapping[Names, int]) -> dict[str, int]:
    """For each sender, the most that disjoint blocks of the others can be worth."""
    if all(len(block) == 1 for block in blocks):
        total = sum(blocks.values())
        return {k: total - blocks.get(frozenset([k]), 0) for k in group}

    @cache
    def dearest(servers: Names) -> int:
        if not servers:
            return 0
        first = min(servers)
        best = dearest(servers - {first})
        for block, price in blocks.items():
            if first in block and block <= servers:
                best = max(best, price + dearest(servers - block))
        return best

    return {k: dearest(group - {k}) for k in group}


def _lack(wanters: Names, mappers: Names) -> str:
    return f"what {sorted(wanters)} lack of {sorted(mappers)}"
