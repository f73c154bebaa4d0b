"""From the parameters that a user gives to an exact setting, or to the reason there is none."""

import logging
from collections.abc import Mapping
from fractions import Fraction
from math import ceil, floor
from typing import Any

from design import exact, limits, schemes
from design.describe import counted
from design.errors import InputError
from design.exact import Number
from design.scheme import Scheme
from design.setting import Setting

notice = logging.getLogger("coded_shuffle").warning


def resolve(
    K: Number | None = None,
    lam: Number | None = None,
    *,
    beta: Number | None = None,
    r_star: Number | None = None,
    r: Number | None = None,
    M: Number | None = None,
    N: Number | None = None,
    scheme: str = "asymmetric",
) -> Setting:
    """The setting for `design.build`'s arguments. It builds nothing, so any size will do."""
    if K is None:
        raise InputError("give `K`, the number of servers")
    servers = read_K(K)
    a = None if lam is None else fast_servers(servers, lam)
    chosen = schemes.named(scheme, peers=r is not None or a == servers)
    if chosen.senders == "peers":
        if r is None and beta is None and r_star is None:
            raise InputError(f"the {scheme} scheme on all K servers needs `r`")
        if beta is not None or r_star is not None:
            raise InputError(f"the {scheme} scheme on all K servers takes `r`, not r* or β")
        a, level = a or servers, check_level(chosen, servers, exact.read(r, "r").value)
    else:
        if r is not None:
            raise InputError(f"the {scheme} scheme takes `r_star`, which is r − 1, and not `r`")
        a = _leaving_a_sender(servers, a)
        level = choose_r_star(chosen, a, servers - a, beta, r_star)
    return Setting(chosen, a, servers - a, level, *read_N_and_M(N, M))


def missing(given: Mapping[str, Any]) -> list[str]:
    """The arguments that `design.build` still needs beside these."""
    needed = ("K", "r" if "r" in takes(given) else "lam")
    return [name for name in needed if given.get(name) is None]


def takes(given: Mapping[str, Any]) -> set[str]:
    """The arguments of `design.build` that the scheme among these accepts."""
    lam = given.get("lam")
    peers = given.get("r") is not None or (lam is not None and exact.read(lam, "λ").value == 1)
    scheme = schemes.named(given.get("scheme", "asymmetric"), peers=peers)
    level = {"r"} if scheme.senders == "peers" else {"beta", "r_star"}
    return {"scheme", "K", "lam", "M", "N", *level}


def read_K(K: object) -> int:
    return exact.whole(K, "K", limits.MAX_SERVERS)


def read_N_and_M(N: object, M: object) -> tuple[int | None, int | None]:
    return (
        None if N is None else exact.whole(N, "N", limits.MAX_FUNCTIONS),
        None if M is None else exact.whole(M, "M", limits.MAX_FILES),
    )


def fast_servers(K: int, lam: Number) -> int:
    """a = λK."""
    typed = exact.read(lam, "λ")
    if not 0 < typed.value <= 1:
        raise InputError(f"λ, the share of fast servers, must be above 0 and at most 1; got {lam}")
    a = round(typed.value * K)
    if a == typed.value * K:
        return a
    if a and typed.is_rounding_of(Fraction(a, K)):
        notice(f"λ = {lam} is taken as {Fraction(a, K)}, which makes {a} of {K} servers fast")
        return a
    below = max(1, min(floor(typed.value * K), K - 2))
    valid = [f"{Fraction(n, K)} ({n / K:.4g})" for n in (below, below + 1) if n <= K]
    raise InputError(
        f"λK must be whole, but λ = {lam} of K = {K} is {float(typed.value * K):.6g} servers; "
        f"the nearest valid λ {'are' if valid[1:] else 'is'} {' and '.join(valid)}"
    )


def _leaving_a_sender(K: int, a: int | None) -> int:
    if a is None:
        raise InputError("give `lam`, the share of the servers that are fast")
    if a == K:
        raise InputError(
            'λ = 1 leaves no slow server to send: use `scheme="conventional"` with `r`'
        )
    return a


def choose_r_star(
    scheme: Scheme, a: int, b: int, beta: Number | None, r_star: Number | None
) -> Fraction:
    if beta is not None and r_star is not None:
        raise InputError("give one of `beta` and `r_star`, not both: r* = βa/b")
    if r_star is not None:
        return check_level(scheme, a, exact.read(r_star, "r*").value)
    if beta is not None:
        return check_level(scheme, a, _from_beta(a, b, beta))
    levels = [t for t in scheme.levels(a) if t < a] or [a]
    chosen = check_level(scheme, a, Fraction(next((t for t in levels if t * b > a), levels[-1])))
    why = "smallest with β > 1" if chosen * b > a else "largest that leaves something to shuffle"
    notice(f"no β or r* given: chose r* = {chosen} (β = {Fraction(chosen * b, a)}), the {why}")
    return chosen


def _from_beta(a: int, b: int, beta: Number) -> Fraction:
    typed = exact.read(beta, "β")
    if typed.value < 0:
        raise InputError(f"β must be at least 0; got {beta}")
    r_star = typed.value * a / b
    if r_star > a:
        notice(f"β = {beta} is capped at {b}: with r* = {a}, each fast server maps everything")
        return Fraction(a)
    nearest = round(r_star)
    if nearest != r_star and typed.is_rounding_of(Fraction(nearest * b, a)):
        notice(f"β = {beta} is taken as {Fraction(nearest * b, a)}, which gives r* = {nearest}")
        return Fraction(nearest)
    return r_star


def check_level(scheme: Scheme, n: int, level: Fraction) -> Fraction:
    """Accept a level that the scheme has for n reducers, or one between two that it has."""
    levels = list(scheme.levels(n))
    if floor(level) in levels and ceil(level) in levels:
        return level
    server = "fast server" if scheme.senders == "slow" else "server"
    servers = counted(n, server, f"{server}s")
    if not levels:
        raise InputError(f"there is no {scheme.name} scheme on {servers}")
    if len(levels) > 2 and levels[-1] - levels[0] == len(levels) - 1:
        valid = f"from {levels[0]} to {levels[-1]}"
    else:
        valid = ("one of " if levels[1:] else "") + ", ".join(map(str, levels))
    raise InputError(
        f"{scheme.level_name} must be {valid} for the {scheme.name} scheme on {servers}; "
        f"got {level}"
    )
