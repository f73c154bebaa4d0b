"""The plans that an experiment compares: the core scheme, and its rivals with the same storage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from design import InputError, Plan, build, parameters, parse, schemes
from design.parse import Number
from executor.connect import MOST_LOCAL_WORKERS
from executor.notices import notice

SCHEMES = ("asymmetric", "fast-only", "conventional", "uncoded")
#: The name of a user's plan among them.
OWN = "own"
DEFAULT_K = 8
DEFAULT_R_STAR = 2


@dataclass(frozen=True)
class GridPoint:
    """K workers, of which the first `fast` are fast, and hold r* copies of the input together."""

    K: int
    fast: int
    r_star: Fraction

    @property
    def lam(self) -> Fraction:
        return Fraction(self.fast, self.K)

    @property
    def slow_workers(self) -> range:
        return range(self.fast + 1, self.K + 1)


@dataclass(frozen=True)
class Contender:
    scheme: str
    plan: Plan


def grid(
    K: Number | None, lams: Sequence[Number], r_stars: Sequence[Number], betas: Sequence[Number]
) -> list[GridPoint]:
    """Each λ with each r*, or with each β."""
    servers = parse.whole(DEFAULT_K if K is None else K, "K", MOST_LOCAL_WORKERS, least=2)
    if r_stars and betas:
        raise InputError("give one of `beta` and `r_star`, not both: r* = βa/b")
    core = schemes.named("asymmetric")
    settings = []
    for lam in lams or [Fraction((servers + 1) // 2, servers)]:
        a = parameters.fast_servers(servers, lam)
        b = servers - a
        if not b:
            raise InputError(f"λ must be below 1, or no server is slow; got {lam}")
        chosen = [parameters.choose_r_star(core, a, b, None, r_star) for r_star in r_stars]
        chosen += [parameters.choose_r_star(core, a, b, beta, None) for beta in betas]
        for r_star in chosen or [Fraction(min(DEFAULT_R_STAR, a - 1))]:
            settings.append(GridPoint(servers, a, r_star))
    return list(dict.fromkeys(settings))


def setting_of(plan: Plan) -> GridPoint:
    """The setting with the plan's servers, and as much storage in all."""
    if len(plan.servers) > MOST_LOCAL_WORKERS:
        raise InputError(
            f"the plan has {len(plan.servers):,} servers; the limit is {MOST_LOCAL_WORKERS}"
        )
    if plan.sums:
        raise InputError("a plan of sums runs several jobs at once, and the experiment runs one")
    if not plan.fast:
        raise InputError("the plan has no fast server, so every worker would be slowed")
    return GridPoint(len(plan.servers), len(plan.fast), plan.computation_load - 1)


def built_in(setting: GridPoint, names: Sequence[str]) -> Iterator[Contender]:
    """Those of the schemes that exist at this setting."""
    for name in names:
        if why := _why_not(name, setting):
            notice(f"{name} is left out at λ = {setting.lam} and r* = {setting.r_star}: {why}")
            continue
        try:
            plan = _plan(name, setting)
        except InputError as error:
            raise InputError(f"{name}, which `scheme` can leave out: {error}") from None
        yield Contender(name, plan)


def _why_not(scheme: str, setting: GridPoint) -> str | None:
    if scheme == "conventional":
        return None
    if not setting.slow_workers:
        return "no server is slow"
    if setting.r_star > setting.fast:
        return "there are fewer than r* fast servers"
    if scheme == "fast-only" and setting.r_star < 1:
        return "the fast servers do not hold all of the input"
    return None


def _plan(scheme: str, setting: GridPoint) -> Plan:
    if scheme == "fast-only":
        return build(setting.fast, scheme="conventional", r=setting.r_star)
    if scheme == "conventional":
        return build(setting.K, setting.lam, scheme=scheme, r=setting.r_star + 1)
    return build(setting.K, setting.lam, scheme=scheme, r_star=setting.r_star)
