"""A good shuffle for a placement of any size: send the XORs with the most receivers first.

Batches that have the same mappers make a *class*, and a reducer that is not among them has a demand
for it. One XOR can meet several demands, if each of their reducers maps the classes of all the
others, and the sender maps them all:

    class     mapped by      lacked by
      x       sender, b, c       a
      y       sender, a, c       b          the sender multicasts x ⊕ y ⊕ z to a, b and c
      z       sender, a, b       c

Such demands are a clique, as in index coding. It is served until its smallest demand is met.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from design.plan import Message, Plan, Term
from design.planner.bitsets import ServerSet, lowest, members, set_of
from design.planner.messages import Lane, Multicasts, move
from design.planner.placement import NumericPlan

#: Units are made this many times smaller, so that up to twelve senders can share a value evenly.
FINER = 27_720
SENDERS_TRIED = 3
#: So many demands are tried first, to see how large the cliques get.
SAMPLE = 200
#: The largest cliques of this share of the sample are too rare to get a pass of their own.
RARE = 0.12

#: A set of classes, with a bit for each. One AND finds all that two servers map in common.
Classes = int


class UnmetDemand(Struct, gc=False):
    """What one reducer still lacks of one class."""

    reducer: int
    class_number: int
    mappers: ServerSet
    length: int
    #: The pieces themselves, once some have been sent.
    pieces: Lane | None = None


class DemandClique(NamedTuple):
    """Demands that one XOR from the sender can serve."""

    sender: int
    demands: list[UnmetDemand]


def greedy_messages(numeric: NumericPlan, rates: Sequence[float]) -> tuple[Message, ...]:
    """With one reducer for each function. Senders take turns in proportion to their rates."""
    multicasts = Multicasts(numeric.finer(FINER))
    _Greedy(multicasts, rates).serve_all()
    return multicasts.messages()


def greedy_shuffle(placement: Plan) -> tuple[Message, ...]:
    """For any placement. The values of a function with several reducers are multicast uncoded."""
    shared = {}
    for function, reducers in enumerate(placement.reducers):
        if len(reducers) > 1:
            shared[function] = reducers
    own_functions = []
    for server in placement.servers:
        own_functions.append([function for function in server.reduces if function not in shared])
    numeric = NumericPlan.of(placement)._replace(functions=own_functions)
    messages = list(greedy_messages(numeric, rates=[1.0] * len(numeric.names)))
    for function, reducers in shared.items():
        for number, batch in enumerate(placement.batches):
            if wanters := tuple(name for name in reducers if name not in batch.mappers):
                sender = batch.mappers[function % len(batch.mappers)]
                messages.append(Message(sender, wanters, (Term(number, function),)))
    return tuple(messages)


class _Greedy:
    """Fills the multicasts. Each list here has an entry for each server."""

    def __init__(self, multicasts: Multicasts, rates: Sequence[float]) -> None:
        self._multicasts = multicasts
        self._rates = rates
        self._maps: list[Classes] = [0] * len(rates)
        self._lacks: list[Classes] = [0] * len(rates)
        #: By class number.
        self._demands_of: list[dict[int, UnmetDemand]] = [{} for _ in rates]
        #: The seconds of sending that each has been given.
        self._busy = [0.0] * len(rates)
        self._put_reducers_last()

    def _put_reducers_last(self) -> None:
        """A server that reduces nothing can be no receiver, so it is the first choice to send."""
        numeric = self._multicasts.numeric
        longest = numeric.all_values / min(self._rates)
        for server, own in enumerate(numeric.functions):
            if own:
                self._busy[server] = longest

    def serve_all(self) -> None:
        """A demand waits until no larger clique than its best is left to serve."""
        demands = self._list_demands()
        if not demands:
            return
        largest = self._largest_usual_clique(demands)
        waiting_for_size: dict[int, list[UnmetDemand]] = defaultdict(list)
        waiting_for_size[largest] = demands
        for size in range(largest, 0, -1):
            for demand in waiting_for_size.pop(size, ()):
                while demand.length:
                    clique = self._clique_for(demand, enough=size)
                    if len(clique.demands) < size:
                        waiting_for_size[len(clique.demands)].append(demand)
                        break
                    self._serve(clique)

    def _list_demands(self) -> list[UnmetDemand]:
        """Number the classes. Those with few mappers have few other chances, so they go first."""
        _, functions, batches = self._multicasts.numeric
        classes = self._multicasts.batches_of
        reducers = [server for server, own in enumerate(functions) if own]
        demands = []
        for number, mappers in enumerate(sorted(classes, key=int.bit_count)):
            this_class = 1 << number
            size = sum(batches[batch].size for batch in classes[mappers])
            mapping = members(mappers)
            for server in mapping:
                self._maps[server] |= this_class
            for reducer in reducers:
                if reducer not in mapping:
                    length = size * len(functions[reducer])
                    demand = UnmetDemand(reducer, number, mappers, length)
                    self._demands_of[reducer][number] = demand
                    demands.append(demand)
        all_classes = (1 << len(classes)) - 1
        for reducer in reducers:
            self._lacks[reducer] = all_classes - self._maps[reducer]
        return demands

    def _largest_usual_clique(self, demands: Sequence[UnmetDemand]) -> int:
        sizes = []
        for demand in demands[:: len(demands) // SAMPLE + 1]:
            clique = self._clique_for(demand, enough=demand.mappers.bit_count())
            sizes.append(len(clique.demands))
        return sorted(sizes)[int(len(sizes) * (1 - RARE))]

    def _clique_for(self, demand: UnmetDemand, enough: int) -> DemandClique:
        """The largest from a few of the least busy senders, or the first that is enough."""
        mappers = sorted(members(demand.mappers), key=self._busy.__getitem__)
        best = DemandClique(mappers[0], [demand])
        for turn, sender in enumerate(mappers[:SENDERS_TRIED]):
            if len(best.demands) >= enough:
                break
            others = mappers[turn + 1 :] + mappers[:turn]
            partners = self._partners(demand.reducer, sender, others)
            if len(partners) >= len(best.demands):
                best = DemandClique(sender, [demand, *partners])
        return best

    def _partners(self, reducer: int, sender: int, others: Sequence[int]) -> list[UnmetDemand]:
        """Admit each of the others in turn, if every receiver then still has something to get."""
        mapped_by_all = self._maps[reducer] & self._maps[sender]
        admitted = []
        # For each one admitted, the classes that it lacks and all the rest map.
        choices: list[Classes] = []
        for server in others:
            own_choices = self._lacks[server] & mapped_by_all
            if not own_choices:
                continue
            mapped = self._maps[server]
            narrowed = [classes & mapped for classes in choices]
            if all(narrowed):
                admitted.append(server)
                choices = [*narrowed, own_choices]
                mapped_by_all &= mapped
        return list(map(self._first_demand, admitted, choices))

    def _first_demand(self, reducer: int, among: Classes) -> UnmetDemand:
        return self._demands_of[reducer][lowest(among)]

    def _serve(self, clique: DemandClique) -> None:
        of_sender = self._demand_of_sender(clique)
        if of_sender is None:
            self._multicast(clique)
        else:
            self._exchange([*clique.demands, of_sender])

    def _demand_of_sender(self, clique: DemandClique) -> UnmetDemand | None:
        """If the clique is as large as can be, a demand with which the sender joins an exchange."""
        could_be_larger = len(clique.demands) < clique.demands[0].mappers.bit_count()
        if could_be_larger:
            return None
        choices = self._lacks[clique.sender]
        for demand in clique.demands:
            choices &= self._maps[demand.reducer]
        if not choices:
            return None
        return self._first_demand(clique.sender, choices)

    def _multicast(self, clique: DemandClique) -> None:
        """The sender alone serves the whole clique."""
        length = min([demand.length for demand in clique.demands])
        receivers = set_of([demand.reducer for demand in clique.demands])
        for demand in clique.demands:
            self._send(demand, length, clique.sender, receivers)
        self._busy[clique.sender] += length / self._rates[clique.sender]

    def _exchange(self, demands: Sequence[UnmetDemand]) -> None:
        """Each reducer gets an equal part from each of the others, as in design/exchange.py."""
        length = min([demand.length for demand in demands])
        reducers = [demand.reducer for demand in demands]
        everyone = set_of(reducers)
        parts = len(reducers) - 1
        for demand in demands:
            senders = [server for server in reducers if server != demand.reducer]
            for turn, sender in enumerate(senders):
                part = (length + turn) // parts  # the last senders take what does not divide
                self._send(demand, part, sender, receivers=everyone - (1 << sender))
        for sender in reducers:
            self._busy[sender] += length / parts / self._rates[sender]

    def _send(self, demand: UnmetDemand, length: int, sender: int, receivers: ServerSet) -> None:
        if demand.pieces is None:
            demand.pieces = self._multicasts.lacked(demand.reducer, demand.mappers)
        lane = self._multicasts.lane(sender, receivers, demand.reducer)
        move(demand.pieces, lane, length)
        demand.length -= length
        if not demand.length:
            demand.pieces = None
            self._lacks[demand.reducer] -= 1 << demand.class_number
