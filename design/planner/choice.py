"""The quickest plan for a cluster and a workload."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from design import exact, limits
from design.describe import counted
from design.errors import InputError
from design.plan import Plan
from design.planner.cluster import Cluster
from design.planner.coded import offer_coded
from design.planner.costs import TRANSPORTS, Costs, Model, Prediction
from design.planner.families import family_candidates
from design.planner.search import KINDS, Kind, Search
from design.planner.tuning import tune_uncoded
from design.planner.uncoded import offer_uncoded
from design.planner.workload import Input, Workload

FAMILY_SECONDS = 0.03
MOST_NAMED = 4


@dataclass(frozen=True)
class Choice:
    """A plan whose servers have the cluster's names, and how long it should take."""

    plan: Plan
    transport: str
    kind: Kind
    predicted: Prediction
    #: For the best all-to-all that maps each file once.
    plain: Prediction
    why: str


def choose(
    cluster: Cluster,
    workload: Workload,
    transports: Collection[str] = ("unicast",),
    functions: int | None = None,
    *,
    kinds: Collection[Kind] = KINDS,
    patience: float = 0.0,
    costs: Costs | None = None,
) -> Choice:
    """The plan and transport of least predicted time. The same arguments give the same choice.

    Batches are stretches of the input in its order, and each is mapped only where it is held.
    A plain all-to-all is always a candidate, beside plans of the other `kinds`. Planning takes a
    small share of the time that it could save, or about `patience` seconds if that is more.
    """
    if functions is not None:
        functions = exact.whole(functions, "`functions`", limits.MAX_FUNCTIONS)
    if not set(kinds) <= set(KINDS):
        raise InputError(f"`kinds` must be a list of some of {', '.join(KINDS)}; got {kinds}")
    model, input = Model(cluster, workload, costs or Costs()), Input(cluster, workload)
    search = Search(model, input, usable(cluster, transports), functions, kinds, patience)
    explore(search)
    best, plan = search.settle()
    plan = _tidied(plan, cluster)
    what = _what(plan, best.kind, best.transport, cluster)
    why = f"{what}: {_times(search, best.kind, best.prediction)}"
    return Choice(plan, best.transport, best.kind, best.prediction, search.plain.prediction, why)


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


def explore(search: Search, fast: int | None = None) -> None:
    """Offer candidates, the simplest first, for as long as looking further can pay."""
    plain = offer_uncoded(search, once=True)
    if _why_plain(search):
        tune_uncoded(search, plain, once=True)
        return
    copied = offer_uncoded(search, once=False)
    if search.spend(FAMILY_SECONDS):
        for candidate in family_candidates(search, fast):
            search.offer(candidate)
    tune_uncoded(search, plain, once=True)
    tune_uncoded(search, copied, once=False)
    if "coded" in search.kinds:
        offer_coded(search)


def _why_plain(search: Search) -> str | None:
    """Why nothing else need be tried, if that is so."""
    if not set(search.kinds) - {"plain"}:
        return "no other kind was asked for"
    if not any(h.servers.bit_count() > 1 and not h.once for h in search.input.holdings):
        return "no file is on two servers' own disks"
    return None


def _tidied(plan: Plan, cluster: Cluster) -> Plan:
    """Without the servers that have nothing to do, and in the cluster's order."""
    used = {server.name: server for server in plan.servers if server.reduces}
    used |= {server.name: server for server in plan.servers if plan.mapped[server.name]}
    return replace(plan, servers=tuple(used[name] for name in cluster.names if name in used))


def _what(plan: Plan, kind: Kind, transport: str, cluster: Cluster) -> str:
    copies = f"each byte mapped {float(plan.computation_load):.3g} times"
    what = {
        "plain": "a plain all-to-all",
        "local": "no shuffle, each reducer mapping everything",
        "uncoded": f"an uncoded shuffle, {copies}",
        "coded": f"a coded shuffle by {transport}, {copies}",
    }[kind]
    reducers = sum(bool(server.reduces) for server in plan.servers)
    what += f", on {counted(len(plan.servers), 'server', 'servers')}"
    if reducers < len(plan.servers):
        what += f" of which {counted(reducers, 'reduces', 'reduce')}"
    if left_out := [name for name in cluster.names if name not in plan.mapped]:
        more = len(left_out) - MOST_NAMED
        what += f", without {', '.join(left_out[:MOST_NAMED])}" + f" and {more:,} more" * (more > 0)
    return what


def _times(search: Search, kind: Kind, predicted: Prediction) -> str:
    if kind != "plain":
        plain = search.plain.prediction
        bound = _BOUND[plain.bound_by]
        return (
            f"{predicted.seconds:,.1f} s, against {plain.seconds:,.1f} s for a plain one, {bound}"
        )
    reason = _why_plain(search) or "mapping more copies would not pay"
    return f"{predicted.seconds:,.1f} s, {_BOUND[predicted.bound_by]}; {reason}"


_BOUND = {
    "start": "mostly starting",
    "map": "bound by mapping",
    "network": "bound by the network",
    "scheduler": "bound by the scheduler",
    "reduce": "bound by reducing",
}
