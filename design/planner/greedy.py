"""A good shuffle for a placement of any size: send the XORs with the most receivers first.

Batches that have the same mappers are alike, and make a class. What one reducer lacks of one
class is a shortfall. One XOR can serve several shortfalls, if each of their reducers maps the
classes of all the others, and the sender maps them all:

    class     mapped by      lacked by
      x       sender, b, c       a
      y       sender, a, c       b          the sender multicasts x ⊕ y ⊕ z to a, b and c
      z       sender, a, b       c

Such a clique is served until its smallest shortfall is gone.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from design.plan import Message, Plan, Term
from design.planner.bitsets import ServerSet, lowest, members, set_of
from design.planner.messages import Lane, Multicasts, move
from design.planner.placement import BarePlan

#: Values are cut in units that up to twelve senders can share evenly.
GRAIN = 27_720
SENDERS_TRIED = 3
#: So many shortfalls are tried first, to see how large the cliques get.
SAMPLE = 200
#: Cliques so large that only this share of a sample can have one are not worth a pass of their own.
RARE = 0.12

#: A set of classes, with a bit for each. One AND finds all that two servers map in common.
Classes = int


class Shortfall(Struct, gc=False):
    """What one reducer still lacks of one class."""

    reducer: int
    class_number: int
    mappers: ServerSet
    length: int
    #: The pieces themselves, once some have been sent.
    pieces: Lane | None = None


class Clique(NamedTuple):
    """Shortfalls that one XOR from the sender can serve."""

    sender: int
    shortfalls: list[Shortfall]


def greedy_messages(bare: BarePlan, rates: Sequence[float]) -> tuple[Message, ...]:
    """With one reducer for each function. Senders take turns in proportion to their rates."""
    multicasts = Multicasts(bare.finer(GRAIN))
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
    bare = BarePlan.of(placement)._replace(functions=own_functions)
    messages = list(greedy_messages(bare, rates=[1.0] * len(bare.names)))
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
        self._shortfalls_of: list[dict[int, Shortfall]] = [{} for _ in rates]
        #: The seconds of sending that each has been given.
        self._busy = [0.0] * len(rates)
        self._put_reducers_last()

    def _put_reducers_last(self) -> None:
        """A server that reduces nothing can be no receiver, so it is the first choice to send."""
        bare = self._multicasts.bare
        all_values = bare.size * sum(map(len, bare.functions))
        longest = all_values / min(self._rates)
        for server, own in enumerate(bare.functions):
            if own:
                self._busy[server] = longest

    def serve_all(self) -> None:
        """A shortfall waits until no larger clique than its best is left to serve."""
        shortfalls = self._list_shortfalls()
        if not shortfalls:
            return
        largest = self._largest_usual_clique(shortfalls)
        waiting_for_size: dict[int, list[Shortfall]] = defaultdict(list)
        waiting_for_size[largest] = shortfalls
        for size in range(largest, 0, -1):
            for shortfall in waiting_for_size.pop(size, ()):
                while shortfall.length:
                    clique = self._clique_for(shortfall, enough=size)
                    if len(clique.shortfalls) < size:
                        waiting_for_size[len(clique.shortfalls)].append(shortfall)
                        break
                    self._serve(clique)

    def _list_shortfalls(self) -> list[Shortfall]:
        """Number the classes. Those with few mappers have few other chances, so they go first."""
        _, functions, batches = self._multicasts.bare
        classes = self._multicasts.batches_of
        reducers = [server for server, own in enumerate(functions) if own]
        shortfalls = []
        for number, mappers in enumerate(sorted(classes, key=int.bit_count)):
            this_class = 1 << number
            size = sum(batches[batch].size for batch in classes[mappers])
            mapping = members(mappers)
            for server in mapping:
                self._maps[server] |= this_class
            for reducer in reducers:
                if reducer not in mapping:
                    length = size * len(functions[reducer])
                    shortfall = Shortfall(reducer, number, mappers, length)
                    self._shortfalls_of[reducer][number] = shortfall
                    shortfalls.append(shortfall)
        all_classes = (1 << len(classes)) - 1
        for reducer in reducers:
            self._lacks[reducer] = all_classes - self._maps[reducer]
        return shortfalls

    def _largest_usual_clique(self, shortfalls: Sequence[Shortfall]) -> int:
        sizes = []
        for shortfall in shortfalls[:: len(shortfalls) // SAMPLE + 1]:
            clique = self._clique_for(shortfall, enough=shortfall.mappers.bit_count())
            sizes.append(len(clique.shortfalls))
        return sorted(sizes)[int(len(sizes) * (1 - RARE))]

    def _clique_for(self, shortfall: Shortfall, enough: int) -> Clique:
        """The largest that a few of the least busy senders offer, or the first that is enough."""
        mappers = sorted(members(shortfall.mappers), key=self._busy.__getitem__)
        best = Clique(mappers[0], [shortfall])
        for turn, sender in enumerate(mappers[:SENDERS_TRIED]):
            if len(best.shortfalls) >= enough:
                break
            others = mappers[turn + 1 :] + mappers[:turn]
            partners = self._partners(shortfall.reducer, sender, others)
            if len(partners) >= len(best.shortfalls):
                best = Clique(sender, [shortfall, *partners])
        return best

    def _partners(self, reducer: int, sender: int, others: Sequence[int]) -> list[Shortfall]:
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
        return list(map(self._first_shortfall, admitted, choices))

    def _first_shortfall(self, reducer: int, among: Classes) -> Shortfall:
        return self._shortfalls_of[reducer][lowest(among)]

    def _serve(self, clique: Clique) -> None:
        of_sender = self._shortfall_of_sender(clique)
        if of_sender is None:
            self._multicast(clique)
        else:
            self._exchange([*clique.shortfalls, of_sender])

    def _shortfall_of_sender(self, clique: Clique) -> Shortfall | None:
        """If no larger clique could serve them, the members had better all send to each other."""
        could_be_larger = len(clique.shortfalls) < clique.shortfalls[0].mappers.bit_count()
        if could_be_larger:
            return None
        choices = self._lacks[clique.sender]
        for shortfall in clique.shortfalls:
            choices &= self._maps[shortfall.reducer]
        if not choices:
            return None
        return self._first_shortfall(clique.sender, choices)

    def _multicast(self, clique: Clique) -> None:
        """The sender serves all."""
        length = min([shortfall.length for shortfall in clique.shortfalls])
        receivers = set_of([shortfall.reducer for shortfall in clique.shortfalls])
        for shortfall in clique.shortfalls:
            self._send(shortfall, length, clique.sender, receivers)
        self._busy[clique.sender] += length / self._rates[clique.sender]

    def _exchange(self, shortfalls: Sequence[Shortfall]) -> None:
        """Each reducer gets an equal part from each of the others, as in design/exchange.py."""
        length = min([shortfall.length for shortfall in shortfalls])
        reducers = [shortfall.reducer for shortfall in shortfalls]
        everyone = set_of(reducers)
        parts = len(reducers) - 1
        for shortfall in shortfalls:
            senders = [server for server in reducers if server != shortfall.reducer]
            for turn, sender in enumerate(senders):
                part = (length + turn) // parts  # the last senders take what does not divide
                self._send(shortfall, part, sender, receivers=everyone - (1 << sender))
        for sender in reducers:
            self._busy[sender] += length / parts / self._rates[sender]

    def _send(self, shortfall: Shortfall, length: int, sender: int, receivers: ServerSet) -> None:
        if shortfall.pieces is None:
            shortfall.pieces = self._multicasts.lacked(shortfall.reducer, shortfall.mappers)
        lane = self._multicasts.lane(sender, receivers, shortfall.reducer)
        move(shortfall.pieces, lane, length)
        shortfall.length -= length
        if not shortfall.length:
            shortfall.pieces = None
            self._lacks[shortfall.reducer] -= 1 << shortfall.class_number
