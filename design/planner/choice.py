"""The quickest plan for a cluster and a workload: which candidates are tried, and in what order.

Each is offered to a `Search`, which predicts its time, keeps the best, and says when to stop.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from design import limits, parse
from design.errors import InputError
from design.plan import Plan
from design.planner.bitsets import members, set_of
from design.planner.built_in import scheme_candidates
from design.planner.cluster import Cluster, TooLittleStorage
from design.planner.costs import TRANSPORTS, Costs, Model, Prediction
from design.planner.greedy import greedy_messages
from design.planner.placement import NumericBatch, NumericPlan, number_functions
from design.planner.reports import Advice, PlanReport, advice_from
from design.planner.search import ALIKE, KINDS, MOST_SECONDS, PlanKind, Search
from design.planner.tuning import CodedTuner, UncodedTuner
from design.planner.uncoded import HeuristicPlan, offer_uncoded
from design.planner.usage import usage_of
from design.planner.workload import Input, Location, Workload

#: Roughly what it takes to predict the times of the built-in schemes.
SCHEME_SECONDS = 0.03
#: What greedy coding takes for each value (one function on one batch), and the most values.
GREEDY_SECONDS = 5e-5
MOST_VALUES = 1_000_000


@dataclass(frozen=True)
class Choice:
    """A plan whose servers have the cluster's names, and how long it should take."""

    plan: Plan
    transport: str
    kind: PlanKind
    predicted: Prediction
    #: The prediction for the best all-to-all that maps each file once.
    plain: Prediction
    why: str
    #: The other candidates too.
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

    Batches are consecutive parts of the input, and each is mapped only where it is held.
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
    search = Search(model, input, _usable(cluster, transports), functions, kinds, patience)
    advice = _offer_all(search, fast)
    plan = _without_idle_servers(search.best.built(), cluster)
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
    search = Search(model, input, _usable(cluster, TRANSPORTS), None, kinds, MOST_SECONDS)
    advice = _offer_all(search, fast)
    if not kinds:
        return dataclasses.replace(advice, only_plain="no plan fits the storage")
    return advice


def predict(
    cluster: Cluster, workload: Workload, plan: Plan, transport: str, costs: Costs | None = None
) -> Prediction:
    """The time of any plan whose servers have the cluster's names."""
    _check_transports([transport])
    model = Model(cluster, workload, costs or Costs())
    return model.predict(usage_of(plan, cluster.names, transport), transport)


def _usable(cluster: Cluster, transports: Collection[str]) -> list[str]:
    """Those of the transports that the cluster can carry, the simplest first."""
    _check_transports(transports)
    found = [transport for transport in TRANSPORTS if transport in transports]
    if "multicast" in found and not cluster.multicast:
        found.remove("multicast")
    if not found:
        raise InputError("the cluster carries no multicast, and no other transport is allowed")
    return found


def _check_transports(transports: Collection[str]) -> None:
    if not transports or not set(transports) <= set(TRANSPORTS):
        raise InputError(f"`transports` must be some of {', '.join(TRANSPORTS)}; got {transports}")


def _without_idle_servers(plan: Plan, cluster: Cluster) -> Plan:
    """The plan with only the servers that have work, in the cluster's order."""
    used = {}
    for server in plan.servers:
        if server.reduces or plan.mapped[server.name]:
            used[server.name] = server
    return replace(plan, servers=tuple(used[name] for name in cluster.names if name in used))


def _offer_all(search: Search, fast: int | None) -> Advice:
    """Offer candidates, the simplest first, for as long as looking further can pay."""
    plain = offer_uncoded(search, once=True)
    if only_plain := _why_plain(search):
        _tune_uncoded(search, plain, once=True)
    else:
        copied = offer_uncoded(search, once=False)
        if search.spend(SCHEME_SECONDS):
            # Of candidates within the margin the first is chosen, so the quickest goes first.
            for candidate in sorted(scheme_candidates(search, fast), key=attrgetter("seconds")):
                search.offer(candidate)
        _tune_uncoded(search, plain, once=True)
        _tune_uncoded(search, copied, once=False)
        if "coded" in search.kinds:
            _offer_coded(search)
    search.check_best()
    return advice_from(search, only_plain)


def _why_plain(search: Search) -> str | None:
    """Why nothing else need be tried, if that is so."""
    if not set(search.kinds) - {"plain"}:
        return "no other kind was asked for"
    for location in search.input.size_at:
        if location.servers.bit_count() > 1 and not location.remote:
            return None
    return "no file is on two servers' own disks"


def _tune_uncoded(search: Search, heuristic: Sequence[HeuristicPlan], once: bool) -> None:
    """Tune the quickest heuristic plan and, unless the servers are alike, that of equal shares."""
    quickest = min(heuristic, key=lambda plan: plan.candidate.seconds)
    equal_shares = heuristic[0]
    capacities = search.model.capacities
    are_alike = capacities.max() <= ALIKE * capacities.min()
    starts = [quickest]
    if not are_alike and quickest is not equal_shares:
        starts.append(equal_shares)
    for candidate, amounts in starts:
        tuner = UncodedTuner(search, None if once else amounts)
        tuner.tune(search.function_counts(candidate.usage.reduced))


def _offer_coded(search: Search) -> None:
    """Offer coded plans: by a linear programme if there is time for one, or else greedily.

    They start from equal shares of the functions, and from those of the best plan so far.
    """
    starts = []
    for weights in np.ones(search.model.K), search.best.usage.reduced:
        counts = search.function_counts(weights)
        has_two_reducers = max(counts) < sum(counts)
        if has_two_reducers and counts not in starts:
            starts.append(counts)
    for transport in _transports_worth_coding(search):
        for counts in starts:
            if not CodedTuner(search, transport).tune(counts):
                _offer_greedy(search, counts, transport)


def _transports_worth_coding(search: Search) -> Iterator[str]:
    """Coding relieves a shared network and the senders' links, but never a receiver's link."""
    usage = search.best.usage
    links = search.model.links
    links_differ = links.max() > ALIKE * links.min()
    sending_is_longer = (usage.sent / links).max() > ALIKE * (usage.received / links).max()
    senders_wait = links_differ or sending_is_longer
    is_shared = search.model.cluster.network == "shared"
    if "multicast" in search.transports and (senders_wait or is_shared):
        yield "multicast"
    if "relay" in search.transports and senders_wait:
        yield "relay"


def _offer_greedy(search: Search, counts: Sequence[int], transport: str) -> None:
    input = search.input
    values = input.runs * sum(counts)
    if not input.placed or values > MOST_VALUES:
        return
    seconds = GREEDY_SECONDS * values
    most = max(location.servers.bit_count() for location in input.size_at if not location.remote)
    for copies in sorted({min(most, limit) for limit in (2, 3, 5)}, reverse=True):
        # Coding can save most of a long job, so its first try has no fixed limit on time.
        first = all(candidate.kind != "coded" for candidate in search.candidates)
        if search.spend(seconds) or (first and seconds <= search.worth_spending):
            batches = input.batches(_with_copies(search, counts, copies))
            numeric = NumericPlan(search.names, number_functions(counts), batches)
            plan = numeric.plan(greedy_messages(numeric, search.model.links.tolist()))
            search.offer(search.built_candidate(plan, transport))


def _with_copies(
    search: Search, counts: Sequence[int], copies: int
) -> dict[Location, list[NumericBatch]]:
    """Map each file on at most that many servers: reducers first, and the least busy."""
    capacities = search.model.capacities.tolist()
    mapped = [0] * len(counts)

    def turn(size: int, k: int) -> tuple[bool, float]:
        return not counts[k], (mapped[k] + size) / capacities[k]

    batches = {}
    for location, size in search.input.size_at.items():
        in_turn = sorted(members(location.servers), key=partial(turn, size))
        chosen = in_turn[:1] if location.remote else in_turn[:copies]
        for k in chosen:
            mapped[k] += size
        batches[location] = [NumericBatch(size, set_of(chosen))]
    return batches
