"""From the parameters that a user gives to an exact setting, or to the reason there is none."""

import logging
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil, floor
from typing import Any

from design import exact, limits, schemes
from design.describe import counted
from design.errors import InputError
from design.exact import Number
from design.scheme import Family, Parameter, Scheme
from design.setting import AnySetting, FamilySetting, Setting

notice = logging.getLogger("coded_shuffle").warning


def resolve(
    K: Number | None = None, lam: Number | None = None, *, scheme: str = "asymmetric", **others: Any
) -> AnySetting:
    """The setting for `design.build`'s arguments. It builds nothing, so any size will do."""
    arguments = {"scheme": scheme, "K": K, "lam": lam, **others}
    given = {name: value for name, value in arguments.items() if value is not None}
    chosen = schemes.family(scheme) or schemes.named(scheme)
    if isinstance(chosen, Family):
        _refuse_others(chosen, given, takes(given))
        return family_setting(chosen, given)
    _refuse_others(chosen, given, takes(given) | {"r", "r_star", "beta"})
    return _array_setting(**given)


def missing(given: Mapping[str, Any]) -> list[str]:
    """The arguments that `design.build` still needs beside these."""
    family = schemes.family(given.get("scheme"))
    needed = family.arguments if family else ["K", "r" if "r" in takes(given) else "lam"]
    return [name for name in needed if given.get(name) is None]


def takes(given: Mapping[str, Any]) -> set[str]:
    """The arguments of `design.build` that the scheme among these accepts."""
    common = {"scheme", "K", "lam", "M", "N"}
    if family := schemes.family(given.get("scheme")):
        # A sum is as large as one value, so whole files would change nothing.
        return {*common, "r", *family.arguments} - ({"M"} if family.sums else set())
    lam = given.get("lam")
    peers = given.get("r") is not None or (lam is not None and exact.read(lam, "λ").value == 1)
    scheme = schemes.named(given.get("scheme", "asymmetric"), peers=peers)
    return common | ({"r"} if scheme.senders == "peers" else {"beta", "r_star"})


def _refuse_others(scheme: Scheme | Family, given: Mapping[str, Any], accepted: set[str]) -> None:
    for name in given:
        if name not in accepted:
            raise InputError(f"the {scheme.name} scheme takes no `{name}`")


def _array_setting(
    scheme: str,
    K: Number | None = None,
    lam: Number | None = None,
    beta: Number | None = None,
    r_star: Number | None = None,
    r: Number | None = None,
    M: Number | None = None,
    N: Number | None = None,
) -> Setting:
    if K is None:
        raise InputError("give `K`, the number of servers")
    servers = read_K(K)
    a = None if lam is None else fast_servers(servers, lam)
    chosen = schemes.named(scheme, peers=r is not None or a == servers)
    if chosen.senders == "peers":
        if beta is not None or r_star is not None:
            raise InputError(f"the {scheme} scheme on all K servers takes `r`, not r* or β")
        if r is None:
            raise InputError(f"the {scheme} scheme on all K servers needs `r`")
        a, level = a or servers, check_level(chosen, servers, exact.read(r, "r").value)
    else:
        if r is not None:
            raise InputError(f"the {scheme} scheme takes `r_star`, which is r − 1, and not `r`")
        a = _leaving_a_sender(servers, a)
        level = choose_r_star(chosen, a, servers - a, beta, r_star)
    return Setting(chosen, a, servers - a, level, *read_N_and_M(N, M))


def family_setting(family: Family, given: Mapping[str, Any]) -> FamilySetting:
    """Read a family's own arguments. K and r may follow from them, and must then agree."""
    if absent := [f"`{name}`" for name in family.arguments if given.get(name) is None]:
        raise InputError(f"the {family.name} scheme needs {' and '.join(absent)}")
    arguments = {own.name: _read(own, given[own.name]) for own in family.parameters}
    shape = family.shape(**arguments)
    for name, value in (("K", read_K(shape.K)), ("r", shape.r)):
        if name in given and exact.read(given[name], name).value != value:
            raise InputError(f"this {family.name} scheme has {name} = {value}; got {given[name]}")
    a = fast_servers(shape.K, given.get("lam", 1))
    N, M = read_N_and_M(given.get("N"), given.get("M"))
    if N and N % shape.functions:
        least = exact.readable(shape.functions)
        raise InputError(f"N must be a multiple of {least} in this {family.name} scheme; got {N}")
    return FamilySetting(family, arguments, shape, a, N or shape.functions, M)


def _read(parameter: Parameter, typed: Any) -> int | tuple[int, ...]:
    if not parameter.many:
        return exact.whole(typed, parameter.name, limits.MAX_SERVERS)
    if isinstance(typed, str) or not isinstance(typed, Sequence):
        typed = re.split(r"\s*[,;x×]\s*|\s+", str(typed).strip(" ()[],"))
    return tuple(exact.whole(n, f"each of `{parameter.name}`", limits.MAX_SERVERS) for n in typed)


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
    symbol, server = ("r*", "fast server") if scheme.senders == "slow" else ("r", "server")
    servers = counted(n, server, f"{server}s")
    if not levels:
        raise InputError(f"there is no {scheme.name} scheme on {servers}")
    if len(levels) > 2 and levels[-1] - levels[0] == len(levels) - 1:
        valid = f"from {levels[0]} to {levels[-1]}"
    else:
        valid = ("one of " if levels[1:] else "") + ", ".join(map(str, levels))
    raise InputError(
        f"{symbol} must be {valid} for the {scheme.name} scheme on {servers}; got {level}"
    )
