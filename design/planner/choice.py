"""The quickest plan for a cluster and a workload."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from design import limits, parse
from design.errors import InputError
from design.plan import Plan
from design.planner.advice import Advice, advice_from
from design.planner.cluster import Cluster, TooLittleStorage
from design.planner.coded import offer_coded
from design.planner.costs import TRANSPORTS, Costs, Model, Prediction
from design.planner.families import scheme_candidates
from design.planner.report import PlanReport
from design.planner.search import KINDS, MOST_SECONDS, PlanKind, Search
from design.planner.tuning import tune_uncoded
from design.planner.uncoded import offer_uncoded
from design.planner.workload import Input, Workload

#: Roughly what it takes to price the built-in schemes.
SCHEME_SECONDS = 0.03


@dataclass(frozen=True)
class Choice:
    """A plan whose servers have the cluster's names, and how long it should take."""

    plan: Plan
    transport: str
    kind: PlanKind
    predicted: Prediction
    #: For the best all-to-all that maps each file once.
    plain: Prediction
    why: str
    #: All that was priced.
    advice: Advice = field(repr=False)

    @property
    def report(self) -> PlanReport:
        figures = {"L_lower_bound": str(self.plan.lower_bound), **self.advice.as_json()}
        return PlanReport(self.plan, figures, [f"Chose {self.why}."])

    def _repr_html_(self) -> str:
        return self.advice._repr_html_() + self.report.as_html()


def choose(
    cluster: Cluster,
    workload: Workload,
    transports: Collection[str] = ("unicast",),
    functions: int | None = None,
    *,
    kinds: Collection[PlanKind] = KINDS,
    patience: float = 0.0,
    costs: Costs | None = None,
    fast: int | None = None,
) -> Choice:
    """The plan and transport of least predicted time. The same arguments give the same choice.

    Batches are stretches of the input in its order, and each is mapped only where it is held.
    A plain all-to-all is always a candidate, beside plans of the other `kinds`. Planning takes a
    small share of the time that it could save, or about `patience` seconds if that is more.
    Built-in schemes have `fast` fast servers, or else the best number.
    """
    if functions is not None:
        functions = parse.whole(functions, "`functions`", limits.MAX_FUNCTIONS)
    if not set(kinds) <= set(KINDS):
        raise InputError(f"`kinds` must be a list of some of {', '.join(KINDS)}; got {kinds}")
    model = Model(cluster, workload, costs or Costs())
    input = Input(cluster, workload)
    search = Search(model, input, usable(cluster, transports), functions, kinds, patience)
    advice = _explore(search, fast)
    plan = _tidied(search.best.built(), cluster)
    chosen = advice.chosen
    plain = advice.best_plain.predicted
    return Choice(plan, chosen.transport, chosen.kind, chosen.predicted, plain, advice.why, advice)


def advise(cluster: Cluster, workload: Workload, fast: int | None = None) -> Advice:
    """The report of `choose`, with every transport and all its patience, but with no plan."""
    kinds = KINDS
    try:
        input = Input(cluster, workload)
    except TooLittleStorage:  # plain Dask can stream its input
        servers = tuple(dataclasses.replace(node, storage=None) for node in cluster.servers)
        cluster = dataclasses.replace(cluster, servers=servers)
        input = Input(cluster, workload)
        kinds = ()
    model = Model(cluster, workload, Costs())
    search = Search(model, input, usable(cluster, TRANSPORTS), None, kinds, MOST_SECONDS)
    advice = _explore(search, fast)
    if not kinds:
        return dataclasses.replace(advice, only_plain="no plan fits the storage")
    return advice


def predict(
    cluster: Cluster, workload: Workload, plan: Plan, transport: str, costs: Costs | None = None
) -> Prediction:
    """The time of any plan whose servers have the cluster's names."""
    _check_transports([transport])
    model = Model(cluster, workload, costs or Costs())
    return model.predict(model.usage(plan, transport), transport)


def usable(cluster: Cluster, transports: Collection[str]) -> list[str]:
    """Those of the transports that the cluster can carry, the simplest first."""
    _check_transports(transports)
    found = [t for t in TRANSPORTS if t in transports and (cluster.multicast or t != "multicast")]
    if not found:
        raise InputError("the cluster carries no multicast, and no other transport is allowed")
    return found


def _check_transports(transports: Collection[str]) -> None:
    if not transports or not set(transports) <= set(TRANSPORTS):
        raise InputError(f"`transports` must be some of {', '.join(TRANSPORTS)}; got {transports}")


def _explore(search: Search, fast: int | None) -> Advice:
    """Offer candidates, the simplest first, for as long as looking further can pay."""
    plain = offer_uncoded(search, once=True)
    if only_plain := _why_plain(search):
        tune_uncoded(search, plain, once=True)
    else:
        copied = offer_uncoded(search, once=False)
        if search.spend(SCHEME_SECONDS):
            # No built-in scheme is simpler to ask for than another.
            for candidate in sorted(scheme_candidates(search, fast), key=attrgetter("seconds")):
                search.offer(candidate)
        tune_uncoded(search, plain, once=True)
        tune_uncoded(search, copied, once=False)
        if "coded" in search.kinds:
            offer_coded(search)
    search.settle()
    return advice_from(search, only_plain)


def _why_plain(search: Search) -> str | None:
    """Why nothing else need be tried, if that is so."""
    if not set(search.kinds) - {"plain"}:
        return "no other kind was asked for"
    for holding in search.input.holdings:
        if holding.servers.bit_count() > 1 and not holding.once:
            return None
    return "no file is on two servers' own disks"


def _tidied(plan: Plan, cluster: Cluster) -> Plan:
    """Without the servers that have nothing to do, and in the cluster's order."""
    used = {}
    for server in plan.servers:
        if server.reduces or plan.mapped[server.name]:
            used[server.name] = server
    return replace(plan, servers=tuple(used[name] for name in cluster.names if name in used))
