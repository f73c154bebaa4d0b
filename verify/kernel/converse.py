"""Check a proof by nested cuts that no shuffle has a lower load, in exact arithmetic.

It holds for every shuffle: linear or not, with forwarding, in any number of rounds. It assumes
that values are independent, that each server maps whole batches, and that there are no sums.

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
       times. A value gains d + (|S| − t − d)·d/(t + d − 1), which is |S| − 1 times its term.

A proof is a weight ≥ 0 for each rule that it uses. If their weighted sum has each R(everyone, k)
at most once on the left, net, and no other R there, then L is at least the sum of their gains.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cache
from math import lcm

from msgspec import Struct

from design.plan import Plan
from verify.kernel.numbers import Names, Rejected, common_denominator, number


class _Rule(Struct, frozen=True, forbid_unknown_fields=True, tag_field="rule", tag=str.lower):
    weight: str
    servers: Names


class CountingRule(_Rule, frozen=True, tag="count"):
    pass


class Cut(_Rule, frozen=True):
    senders: Names


class Fall(_Rule, frozen=True):
    senders: Names
    within: Names


Rule = CountingRule | Cut | Fall


class Chain:
    """Rules whose weights have been checked, and what they gain."""

    def __init__(self, plan: Plan, rules: Sequence[Rule]) -> None:
        self.everyone = frozenset(server.name for server in plan.servers)
        self.rules = rules
        weights = [number(rule.weight) for rule in rules]
        #: The weights are whole numbers, and prove a bound on this many times L.
        self.scale = common_denominator(weights)
        self.weights = [int(weight * self.scale) for weight in weights]
        self._check_credits()
        # Gains are counted in whole numbers too. All the values come to `_whole`.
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
        credits: dict[tuple[Names, str], int] = defaultdict(int)
        for k in self.everyone:
            credits[self.everyone, k] = self.scale
        for rule, weight in zip(self.rules, self.weights, strict=True):
            senders, within = sides(rule)
            nested = senders <= (rule.servers if within is None else within) <= rule.servers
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
                total += weight * self._gain(rule, mappers)
        return Fraction(total, self._whole * self.scale)

    def gain(self, rule: Rule, placement: Mapping[Names, Fraction]) -> Fraction:
        """What one rule gains, as a share of all values."""
        inside = (mappers for mappers in placement if mappers <= rule.servers)
        return Fraction(sum(placement[on] * self._gain(rule, on) for on in inside), self._whole)

    def _gain(self, rule: Rule, mappers: Names) -> int:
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
    return rule.senders, rule.senders if isinstance(rule, Cut) else rule.within
