"""Check a certificate that no one-shot XOR plan has a lower load, in exact arithmetic.

In a one-shot plan a sender XORs pieces that it has mapped, and each receiver gets its piece from
that one message, by cancelling pieces that it has mapped itself.

The certificate sets a price p(k, T) ≥ 0 on each byte that reducer k lacks of input that exactly
the servers T map. A price that is not listed is 0. Suppose that

1. more mappers never raise a price: p(k, T) ≤ p(k, T − j); and
2. in any group G, whoever sends, the others' prices p(k, G − k) come to at most 1.

A message from i to G − i can give k only input that all of G − k map. So by 1 and 2, a byte sent
delivers bytes worth at most 1, and the load is at least the worth of all that reducers lack.

For a claim about every placement, the certificate also sets a rent ≥ 0 on each server's storage.
Adding the rent for what is stored, and taking off the rent for all the storage, cannot raise that
worth; and the result is at least what it would be with all the input on the cheapest T.

Nothing here comes from the planner or its solver but the numbers, and any numbers that pass
give a true bound.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Literal

import msgspec

from design import Plan

#: A claim about every placement is checked for each set of servers.
MOST_SERVERS = 12
_NUMBER = re.compile(r"[0-9]{1,1000}(/[1-9][0-9]{0,999})?")

Mappers = frozenset[str]
Prices = Mapping[tuple[str, Mappers], Fraction]


class _Certificate(msgspec.Struct, forbid_unknown_fields=True):
    prices: list[tuple[str, Mappers, str]]
    storage: dict[str, str] | None = None
    rents: dict[str, str] = {}


class _Rejected(Exception):
    pass


@dataclass(frozen=True)
class Optimality:
    """What a certificate shows. Whether the plan itself decodes is for `prove` to say."""

    #: bounded: the certificate is valid, but its bound is below the plan's load.
    verdict: Literal["optimal", "bounded", "rejected"]
    bound: Fraction | None
    statement: str

    def as_json(self) -> dict[str, str | None]:
        bound = None if self.bound is None else str(self.bound)
        return {"verdict": self.verdict, "bound": bound, "statement": self.statement}


def check_optimality(plan: Plan) -> Optimality | None:
    """Check the certificate in a well-formed plan's `scheme`. None if there is none."""
    if "certificate" not in (plan.scheme or {}):
        return None
    try:
        certificate = msgspec.convert((plan.scheme or {})["certificate"], _Certificate)
        bound = _bound(plan, certificate)
    except (_Rejected, msgspec.ValidationError) as error:
        return Optimality("rejected", None, f"The certificate of optimality is rejected: {error}.")
    scope = "this placement" if certificate.storage is None else "any placement within the storage"
    if certificate.storage is not None:
        scope += f" ({', '.join(certificate.storage[server.name] for server in plan.servers)})"
    claim = f"with {scope} and these shares of the functions, no one-shot XOR plan has L < {bound}"
    if bound == plan.load:
        return Optimality("optimal", bound, f"Optimal: {claim}.")
    return Optimality("bounded", bound, f"Not shown to be optimal: {claim}.")


def _bound(plan: Plan, certificate: _Certificate) -> Fraction:
    if plan.sums or any(len(reducers) != 1 for reducers in plan.reducers):
        raise _Rejected("it holds only with one reducer for each function, and no sums")
    shares = {server.name: Fraction(len(server.reduces), plan.functions) for server in plan.servers}
    prices = _prices(certificate, frozenset(shares))
    _check_falling(prices)
    _check_messages(prices)
    worth: dict[Mappers, Fraction] = {}
    for (k, mappers), price in prices.items():
        worth[mappers] = worth.get(mappers, 0) + shares[k] * price
    if certificate.storage is None:
        bound = Fraction(sum(b.share * worth.get(frozenset(b.mappers), 0) for b in plan.batches))
    else:
        bound = _over_placements(plan, worth, certificate.storage, certificate.rents)
    if bound > plan.load:
        raise _Rejected(f"L is below its bound of {bound}, so this is no working one-shot plan")
    return bound


def _number(text: str) -> Fraction:
    if not _NUMBER.fullmatch(text):
        raise _Rejected(f"{text!r:.40} is not a fraction that is at least 0")
    return Fraction(text)


def _prices(certificate: _Certificate, names: Mappers) -> Prices:
    prices = {}
    for k, mappers, price in certificate.prices:
        if not mappers or k in mappers or not mappers | {k} <= names or (k, mappers) in prices:
            raise _Rejected(f"it cannot have that price for {_lack(k, mappers)}")
        prices[k, mappers] = _number(price)
    return prices


def _lack(k: str, mappers: Mappers) -> str:
    return f"what {k!r} lacks of {sorted(mappers)}"


def _check_falling(prices: Prices) -> None:
    for (k, mappers), price in prices.items():
        for j in sorted(mappers) if len(mappers) > 1 else ():
            if price > prices.get((k, mappers - {j}), 0):
                raise _Rejected(f"the price of {_lack(k, mappers)} is higher than without {j!r}")


def _check_messages(prices: Prices) -> None:
    for group in dict.fromkeys(mappers | {k} for k, mappers in prices):
        own = {k: prices.get((k, group - {k}), Fraction()) for k in sorted(group)}
        sender = min(own, key=own.__getitem__)
        if (worth := sum(own.values()) - own[sender]) > 1:
            receivers = sorted(group - {sender})
            raise _Rejected(f"a byte from {sender!r} to {receivers} would be worth {worth}")


def _over_placements(
    plan: Plan,
    worth: Mapping[Mappers, Fraction],
    storage: Mapping[str, str],
    rents: Mapping[str, str],
) -> Fraction:
    names = [server.name for server in plan.servers]
    if len(names) > MOST_SERVERS:
        raise _Rejected(f"a claim about every placement is for up to {MOST_SERVERS} servers")
    if not set(names) == set(storage) == set(rents):
        raise _Rejected("it must give the storage and the rent of each server, and of no other")
    room, rent = ({k: _number(amounts[k]) for k in names} for amounts in (storage, rents))
    for k in names:
        if (mapped := sum(plan.batches[batch].share for batch in plan.mapped[k])) > room[k]:
            raise _Rejected(f"{k!r} maps {mapped} of the input, and can store only {room[k]}")
    cheapest = min(worth.get(T, Fraction()) + sum(rent[k] for k in T) for T in _sets_of(names))
    return cheapest - sum(rent[k] * room[k] for k in names)


def _sets_of(names: list[str]) -> Iterator[Mappers]:
    for size in range(1, len(names) + 1):
        yield from map(frozenset, combinations(names, size))
