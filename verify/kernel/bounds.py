"""Check the two kinds of proof that no plan has a lower load, in exact arithmetic.

**Nested cuts** (`NestedCuts`) hold for every shuffle: linear or not, with forwarding, in any number
of rounds. They assume that values are independent, that each server maps whole batches, and that
there are no sums.

For a set S of servers, let Y(S) be all the values that servers outside S hold or want. Let R(S, k)
be the entropy of the messages that k sends, each given Y(S) and all earlier messages. A server
outside S can form its messages from those, so by the chain rule the sum of R(S, k) over k in S is
the entropy of all messages given Y(S). With S = everyone, that is at most L.

Fall   For W ⊆ S, R(S, k) ≥ R(W, k), since Y(W) includes Y(S).

Cut    For V ⊂ S, and sums over k in V:  Σ R(S, k) ≥ new + Σ R(V, k). Here `new` is the size of
       the values that only V holds, only S wants, and someone in S − V wants.
       Proof. Reveal what S − V holds too. Then only V's messages tell anything, so the left side
       is at least the entropy of all messages. From those, S − V decodes `new`, and knows Y(V).

Count  Σ R(S, k) ≥ Σ size·d/(t + d − 1), over the values that t of S hold, d of S want, and nobody
       else holds or wants. This is the bound of Li, Maddah-Ali, Yu and Avestimehr.
       Proof. By induction: add the cuts with V = S − j, for each j. The left side comes |S| − 1
       times. A value counts d + (|S| − t − d)·d/(t + d − 1), which is |S| − 1 times its term.

A proof is a weight ≥ 0 for each rule that it uses. If their weighted sum has each R(everyone, k)
at most once on the left, net, and no other R there, then L is at least the sum of their constants.

**Prices** (`Prices`) hold for one-shot plans. In those a sender XORs pieces that it has mapped, and
each receiver gets its piece from that one message, by cancelling pieces that it has mapped itself.

There is a price p(B, T) ≥ 0 on each byte that the reducers B all lack of input that exactly the
servers T map. A price that is not listed is 0. Suppose that

1. more mappers never raise a price: p(B, T) ≤ p(B, T − j);
2. reducers pay no more together than apart: p(B + C, T) ≤ p(B, T) + p(C, T); and
3. in any group G, for disjoint sets B that leave out a sender, the p(B, G − B) come to at most 1.

A term that a message within G gives to B is of input that all of G − B map. So a byte sent delivers
bytes worth at most 1, and the load is at least the worth of all that reducers lack.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations
from math import lcm

from msgspec import Struct

from design.plan import Plan

Names = frozenset[str]

MOST_DIGITS = 1000
_NUMBER = re.compile(rf"([0-9]{{1,{MOST_DIGITS}}})(?:/([1-9][0-9]{{0,{MOST_DIGITS - 1}}}))?")
_TOO_LARGE = 10**MOST_DIGITS


class Rejected(Exception):
    """A certificate does not show what it claims. The message says why."""


def number(text: str) -> Fraction:
    """A number of a certificate: at least 0, and small enough to add quickly."""
    if not (found := _NUMBER.fullmatch(text)):
        raise Rejected(f"{text!r:.40} is not a fraction that is at least 0")
    return Fraction(int(found[1]), int(found[2] or 1))


def common_denominator(amounts: Iterable[Fraction]) -> int:
    common = 1
    for denominator in {amount.denominator for amount in amounts}:
        common = lcm(common, denominator)
        if common >= _TOO_LARGE:
            raise Rejected(f"its numbers' common denominator has over {MOST_DIGITS} digits")
    return common


# Nested cuts


class _Weighted(Struct, frozen=True, forbid_unknown_fields=True, tag_field="rule", tag=str.lower):
    """A rule as a certificate has it. `servers` is its S, `senders` its V and `within` its W."""

    weight: str
    servers: Names


class CountingRule(_Weighted, frozen=True, tag="count"):
    pass


class Cut(_Weighted, frozen=True):
    senders: Names


class Fall(_Weighted, frozen=True):
    senders: Names
    within: Names


Rule = CountingRule | Cut | Fall


class NestedCuts:
    """Rules whose weights have been checked, and their constants."""

    def __init__(self, plan: Plan, rules: Sequence[Rule]) -> None:
        self.everyone = frozenset(server.name for server in plan.servers)
        self.rules = rules
        weights = [number(rule.weight) for rule in rules]
        #: The weights are whole numbers, and prove a bound on this many times L.
        self.scale = common_denominator(weights)
        self.weights = [int(weight * self.scale) for weight in weights]
        self._check_credits()
        # Constants are counted in whole numbers too. All the values come to `_whole`.
        self._per_function = lcm(*range(1, len(plan.servers)))
        self._whole = self._per_function * plan.functions
        self._alone = Counter(names[0] for names in plan.reducers if len(names) == 1)
        self._shared = Counter(frozenset(names) for names in plan.reducers if len(names) > 1)
        self._alone_in = cache(lambda servers: sum([self._alone[k] for k in servers]))
        self._shared_in = cache(lambda servers: [g for g in self._shared if g <= servers])
        self._reduced_in = cache(self._functions_reduced_in)

    @property
    def work(self) -> int:
        """Steps that `worth` takes, at most."""
        counts = sum(isinstance(rule, CountingRule) for rule in self.rules)
        return len(self.rules) + counts * len(self._shared)

    def _check_credits(self) -> None:
        """Each R(S, k) on the left of a rule must be paid for, by L or by the right of another."""
        credits: dict[tuple[Names, str], int] = defaultdict(int)
        for k in self.everyone:
            credits[self.everyone, k] = self.scale
        for rule, weight in zip(self.rules, self.weights, strict=True):
            senders, within = sides(rule)
            inner = rule.servers if within is None else within
            nested = senders <= inner <= rule.servers
            if not (senders and nested and rule.servers <= self.everyone):
                raise Rejected(f"the sets of a rule for {sorted(rule.servers)} are not nested")
            for k in senders:
                credits[rule.servers, k] -= weight
                if within is not None:
                    credits[within, k] += weight
        for (servers, k), credit in credits.items():
            if credit < 0:
                raise Rejected(f"its rules count what {k!r} sends in {sorted(servers)} too often")

    def worth(self, mappers: Names) -> Fraction:
        """The bound on L if these servers, and no others, mapped all of the input."""
        total = 0
        for rule, weight in zip(self.rules, self.weights, strict=True):
            if mappers <= rule.servers:
                total += weight * self._constant(rule, mappers)
        return Fraction(total, self._whole * self.scale)

    def constant(self, rule: Rule, placement: Mapping[Names, Fraction]) -> Fraction:
        """One rule's constant, as a share of all values."""
        inside = (mappers for mappers in placement if mappers <= rule.servers)
        return Fraction(sum(placement[on] * self._constant(rule, on) for on in inside), self._whole)

    def _constant(self, rule: Rule, mappers: Names) -> int:
        if isinstance(rule, CountingRule):
            return self._counted(rule.servers, mappers)
        if isinstance(rule, Cut) and mappers <= rule.senders:
            functions = self._reduced_in(rule.servers) - self._reduced_in(rule.senders)
            return functions * self._per_function
        return 0

    def _counted(self, servers: Names, mappers: Names) -> int:
        t = len(mappers)
        total = (self._alone_in(servers) - self._alone_in(mappers)) * self._per_function // t
        for reducers in self._shared_in(servers):
            if d := len(reducers - mappers):
                total += self._shared[reducers] * d * self._per_function // (t + d - 1)
        return total

    def _functions_reduced_in(self, servers: Names) -> int:
        """How many functions have all their reducers among these servers."""
        return self._alone_in(servers) + sum(self._shared[g] for g in self._shared_in(servers))

    def cheapest_by_sorting(self, rents: Mapping[str, Fraction]) -> Fraction:
        """The least that a set of mappers is worth, with its rents, where sets are too many to try.

        Only one rule is then allowed, for which each mapper takes off an amount of its own.
        """
        if len(self.rules) != 1 or self.rules[0].servers != self.everyone:
            raise Rejected("on this many servers, a bound for a storage has one rule, for everyone")
        (rule,) = self.rules
        weight = number(rule.weight)
        if isinstance(rule, Cut) and len(receivers := self.everyone - rule.senders) == 1:
            # With the receiver, a set is worth nothing. Without it, all sets are worth the same.
            others = min(rents[k] for k in rule.senders)
            return min(*(rents[k] for k in receivers), others + self.worth(rule.senders))
        if not isinstance(rule, CountingRule) or self._shared:
            raise Rejected("on this many servers, that rule cannot be checked for a storage")
        shares = {k: weight * self._alone[k] / self._alone.total() for k in self.everyone}
        return min(_least_by_size(weight, shares, rents))


def _least_by_size(
    weight: Fraction, shares: Mapping[str, Fraction], rents: Mapping[str, Fraction]
) -> Iterable[Fraction]:
    """For each t, the least of (weight − shares of T)/t + rents of T, over sets T of t servers."""
    unit = common_denominator([weight, *shares.values(), *rents.values()])
    servers = [(int(rents[k] * unit), int(shares[k] * unit)) for k in shares]
    for t in range(1, len(servers) + 1):
        added = sorted([t * rent - share for rent, share in servers])
        yield (weight + Fraction(sum(added[:t]), unit)) / t


def sides(rule: Rule) -> tuple[Names, Names | None]:
    """Whose messages a rule is about, and the set S of the R(S, k) on its right, if it has any."""
    if isinstance(rule, CountingRule):
        return rule.servers, None
    if isinstance(rule, Cut):
        return rule.senders, rule.senders
    return rule.senders, rule.within


# Prices

#: The most servers in a group that has a price for several reducers.
MOST_IN_GROUP = 12

#: As in the file: one reducer or several, the mappers, and the price.
PriceEntry = tuple[str | Names, Names, str]


class Prices:
    """Prices that have been checked."""

    def __init__(self, plan: Plan, entries: Sequence[PriceEntry]) -> None:
        everyone = frozenset(server.name for server in plan.servers)
        self._functions = Counter(map(frozenset, plan.reducers))
        distinct = {text for _, _, text in entries}
        amounts = {text: number(text) for text in distinct}
        #: Prices are kept as whole numbers of this fraction of 1.
        self._unit = common_denominator(amounts.values())
        whole = {text: int(amount * self._unit) for text, amount in amounts.items()}
        self._prices: dict[tuple[Names, Names], int] = {}
        for wanting, mappers, text in entries:
            wanters = frozenset([wanting]) if isinstance(wanting, str) else wanting
            group = wanters | mappers
            apart = wanters and mappers and wanters.isdisjoint(mappers)
            repeated = (wanters, mappers) in self._prices
            if not apart or not group <= everyone or repeated:
                raise Rejected(f"it cannot have that price for {_lack(wanters, mappers)}")
            if len(wanters) > 1 and len(group) > MOST_IN_GROUP:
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
        """Conditions 1 and 2."""
        known = self._prices.get
        for (wanters, mappers), price in self._prices.items():
            for j in sorted(mappers):
                if len(mappers) > 1 and price > known((wanters, mappers - {j}), 0):
                    what = _lack(wanters, mappers)
                    raise Rejected(f"the price of {what} is higher than without {j!r}")
            for size in range(1, len(wanters) // 2 + 1):
                for some in map(frozenset, combinations(wanters, size)):
                    if price > known((some, mappers), 0) + known((wanters - some, mappers), 0):
                        what = _lack(wanters, mappers)
                        raise Rejected(f"the price of {what} is higher than for them apart")

    def _check_messages(self) -> None:
        """Condition 3."""
        groups: dict[Names, dict[Names, int]] = defaultdict(dict)
        for (wanters, mappers), price in self._prices.items():
            groups[wanters | mappers][wanters] = price
        for group, prices in groups.items():
            dearest = _dearest_messages(group, prices)
            sender = max(sorted(group), key=dearest.__getitem__)
            if dearest[sender] > self._unit:
                worth = Fraction(dearest[sender], self._unit)
                receivers = sorted(group - {sender})
                raise Rejected(f"a byte from {sender!r} to {receivers} would be worth {worth}")


def _dearest_messages(group: Names, prices: Mapping[Names, int]) -> dict[str, int]:
    """For each sender, the most that disjoint sets of the others can be worth."""
    if all(len(wanters) == 1 for wanters in prices):
        total = sum(prices.values())
        return {k: total - prices.get(frozenset([k]), 0) for k in group}

    @cache
    def dearest(servers: Names) -> int:
        if not servers:
            return 0
        first = min(servers)
        best = dearest(servers - {first})
        for wanters, price in prices.items():
            if first in wanters and wanters <= servers:
                best = max(best, price + dearest(servers - wanters))
        return best

    return {k: dearest(group - {k}) for k in group}


def _lack(wanters: Names, mappers: Names) -> str:
    return f"what {sorted(wanters)} lack of {sorted(mappers)}"
