"""What is held fixed while the load is made least: who reduces, and a placement or a storage."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from design.plan import Plan
from design.planner.lanes import Functions
from design.planner.linear import Programme
from design.planner.programme import Lack, Offer, PlacedShare, ProgrammeLabel, choosing_mappers
from design.planner.sets import ServerSet, members, set_of, subsets
from design.planner.workload import Holding


class RoomLeft(ProgrammeLabel, frozen=True):
    """A row: the room that a server has left. Its price is the server's rent."""

    server: int


@dataclass(frozen=True)
class Problem:
    K: int
    #: The share of the functions that each set of servers reduces.
    reducers: Mapping[ServerSet, Fraction]
    #: The share of the input that each set of servers maps. With `storage` it is one example.
    placement: Mapping[ServerSet, Fraction]
    #: The share of the input that each server can hold, if any placement within that may be used.
    storage: Sequence[Fraction] | None = None

    @classmethod
    def of(cls, plan: Plan, storage: Sequence[Fraction] | None = None) -> "Problem":
        number = {server.name: k for k, server in enumerate(plan.servers)}.__getitem__
        placement: dict[ServerSet, Fraction] = defaultdict(Fraction)
        for batch in plan.batches:
            placement[set_of(map(number, batch.mappers))] += batch.share
        functions = [server.reduces for server in plan.servers]
        return cls(len(plan.servers), _reducers(functions), dict(placement), storage)

    @classmethod
    def within(cls, storage: Sequence[Fraction], functions: Functions) -> "Problem":
        return cls(len(storage), _reducers(functions), {}, storage)

    @property
    def everyone(self) -> ServerSet:
        return (1 << self.K) - 1

    @property
    def reducing(self) -> ServerSet:
        """The servers that reduce anything."""
        return set_of(k for group in self.reducers for k in members(group))

    @property
    def has_several_reducers(self) -> bool:
        return any(group.bit_count() > 1 for group in self.reducers)

    def lacks(self, programme: Programme) -> list[Lack]:
        """Add the placement or the choice of one, and say what reducers then lack."""
        if self.storage is None:
            offers = {Holding(on): Offer(share, [on]) for on, share in self.placement.items()}
            return choosing_mappers(programme, offers, self.reducers)
        anywhere = Holding(self.everyone)
        options = list(subsets(self.everyone))
        lacks = choosing_mappers(programme, {anywhere: Offer(1, options)}, self.reducers)
        for mappers in options:
            for k in members(mappers):
                programme.put(RoomLeft(k), PlacedShare(anywhere, mappers), -1)
        for k, room in enumerate(self.storage):
            programme.require(RoomLeft(k), -room)
        return lacks


def _reducers(functions: Functions) -> dict[ServerSet, Fraction]:
    groups: dict[int, ServerSet] = defaultdict(int)
    for k, own in enumerate(functions):
        for function in own:
            groups[function] |= 1 << k
    return {group: Fraction(n, len(groups)) for group, n in Counter(groups.values()).items()}
