"""From the parameters that a user gives to an exact instance, or to the reason there is none."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import ceil, floor

from design import display, limits, parse, schemes
from design.display import counted
from design.errors import InputError, notice
from design.parse import Number
from design.scheme import Family, Parameter, Scheme, SchemeInstance

#: Arguments of `design.build`, as the user gave them.
BuildArguments = Mapping[str, object]


def resolve(
    K: Number | None = None,
    lam: Number | None = None,
    *,
    scheme: str = "asymmetric",
    **others: object,
) -> SchemeInstance:
    """The instance for `design.build`'s arguments. It builds nothing, so any size will do."""
    arguments = {"scheme": scheme, "K": K, "lam": lam, **others}
    given = {name: value for name, value in arguments.items() if value is not None}
    chosen = _scheme_among(given)
    for name in given:
        if name != "scheme" and name not in chosen.knows:
            raise InputError(f"the {chosen.name} scheme takes no `{name}`")
    if isinstance(chosen, Family):
        return family_instance(chosen, given)
    return _array_instance(scheme, given)


def missing(given: BuildArguments) -> list[str]:
    """The arguments that `design.build` still needs beside these."""
    return [name for name in _scheme_among(given).needs if given.get(name) is None]


def _scheme_among(given: BuildArguments) -> Scheme:
    """The named scheme. If it has two forms, r or λ = 1 asks for the one in which peers send."""
    scheme = schemes.named(given.get("scheme", "asymmetric"))
    if not scheme.slow_servers_send:
        return scheme
    lam = given.get("lam")
    peers = given.get("r") is not None or (lam is not None and parse.number(lam, "λ").value == 1)
    return schemes.named(scheme.name, peers=peers)


def _array_instance(name: str, given: BuildArguments) -> SchemeInstance:
    if "K" not in given:
        raise InputError("give `K`, the number of servers")
    K = read_K(given["K"])
    a = None
    if "lam" in given:
        a = fast_servers(K, given["lam"])
    scheme = schemes.named(name, peers="r" in given or a == K)
    if scheme.slow_servers_send:
        if "r" in given:
            raise InputError(f"the {name} scheme takes `r_star`, which is r − 1, and not `r`")
        if a is None:
            raise InputError("give `lam`, the share of the servers that are fast")
        if a == K:
            raise InputError(
                'λ = 1 leaves no slow server to send: use `scheme="conventional"` with `r`'
            )
        r_star = choose_r_star(scheme, a, K - a, given.get("beta"), given.get("r_star"))
    else:
        if "beta" in given or "r_star" in given:
            raise InputError(f"the {name} scheme on all K servers takes `r`, not r* or β")
        if "r" not in given:
            raise InputError(f"the {name} scheme on all K servers needs `r`")
        a = a or K
        r_star = check_r_star(scheme, K, parse.number(given["r"], "r").value)
    return SchemeInstance(scheme, a, K - a, r_star, read_N(given.get("N")), read_M(given.get("M")))


def family_instance(family: Family, given: BuildArguments) -> SchemeInstance:
    """Read a family's own arguments. K and r may follow from them, and must then agree."""
    absent = [f"`{name}`" for name in family.needs if given.get(name) is None]
    if absent:
        raise InputError(f"the {family.name} scheme needs {' and '.join(absent)}")
    own = {each.name: _read(each, given[each.name]) for each in family.parameters}
    shape = family.shape(**own)
    implied = {"K": read_K(shape.K), "r": shape.r}
    for name, value in implied.items():
        if name in given and parse.number(given[name], name).value != value:
            raise InputError(f"this {family.name} scheme has {name} = {value}; got {given[name]}")
    a = fast_servers(shape.K, given.get("lam", 1))
    N = read_N(given.get("N"))
    M = read_M(given.get("M"))
    if N and N % shape.functions:
        least = display.readable(shape.functions)
        raise InputError(f"N must be a multiple of {least} in this {family.name} scheme; got {N}")
    return SchemeInstance(family, a, shape.K - a, Fraction(shape.r), N, M, own)


def _read(parameter: Parameter, typed: object) -> int | tuple[int, ...]:
    if not parameter.many:
        return parse.whole(typed, parameter.name, limits.MAX_SERVERS)
    if isinstance(typed, str) or not isinstance(typed, Sequence):
        typed = re.split(r"\s*[,;x×]\s*|\s+", str(typed).strip(" ()[],"))
    return tuple(parse.whole(n, f"each of `{parameter.name}`", limits.MAX_SERVERS) for n in typed)


def read_K(K: object) -> int:
    return parse.whole(K, "K", limits.MAX_SERVERS)


def read_N(N: object) -> int | None:
    if N is None:
        return None
    return parse.whole(N, "N", limits.MAX_FUNCTIONS)


def read_M(M: object) -> int | None:
    if M is None:
        return None
    return parse.whole(M, "M", limits.MAX_FILES)


def fast_servers(K: int, lam: object) -> int:
    """a = λK."""
    typed = parse.number(lam, "λ")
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
    are = "are" if len(valid) > 1 else "is"
    raise InputError(
        f"λK must be whole, but λ = {lam} of K = {K} is {float(typed.value * K):.6g} servers; "
        f"the nearest valid λ {are} {' and '.join(valid)}"
    )


def choose_r_star(scheme: Scheme, a: int, b: int, beta: object, r_star: object) -> Fraction:
    """r* from whichever of `beta` and `r_star` is not None, or else the default."""
    if beta is not None and r_star is not None:
        raise InputError("give one of `beta` and `r_star`, not both: r* = βa/b")
    if r_star is not None:
        return check_r_star(scheme, a, parse.number(r_star, "r*").value)
    if beta is not None:
        return check_r_star(scheme, a, _from_beta(a, b, beta))
    return _default_r_star(scheme, a, b)


def _default_r_star(scheme: Scheme, a: int, b: int) -> Fraction:
    with_a_shuffle = [r_star for r_star in scheme.levels(a) if r_star < a]
    chosen = max(with_a_shuffle, default=a)
    for r_star in with_a_shuffle:
        if r_star * b > a:
            chosen = r_star
            break
    check_r_star(scheme, a, Fraction(chosen))
    beta = Fraction(chosen * b, a)
    why = "smallest with β > 1" if beta > 1 else "largest that leaves something to shuffle"
    notice(f"no β or r* given: chose r* = {chosen} (β = {beta}), the {why}")
    return Fraction(chosen)


def _from_beta(a: int, b: int, beta: object) -> Fraction:
    typed = parse.number(beta, "β")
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


def check_r_star(scheme: Scheme, n: int, r_star: Fraction) -> Fraction:
    """Accept an r* that the scheme has for n reducers, or one between two that it has."""
    whole = list(scheme.levels(n))
    if floor(r_star) in whole and ceil(r_star) in whole:
        return r_star
    if scheme.slow_servers_send:
        symbol = "r*"
        servers = counted(n, "fast server", "fast servers")
    else:
        symbol = "r"
        servers = counted(n, "server", "servers")
    if not whole:
        raise InputError(f"there is no {scheme.name} scheme on {servers}")
    if len(whole) == 1:
        valid = str(whole[0])
    elif len(whole) > 2 and whole[-1] - whole[0] == len(whole) - 1:
        valid = f"from {whole[0]} to {whole[-1]}"
    else:
        valid = "one of " + ", ".join(map(str, whole))
    raise InputError(
        f"{symbol} must be {valid} for the {scheme.name} scheme on {servers}; got {r_star}"
    )
