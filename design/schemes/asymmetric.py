"""The asymmetric scheme, which is the core of this project.

Of K servers, a are fast and b are slow. Only fast servers reduce, and only slow servers send.

Map      There is a batch (i, A) for each slow server i and each set A of r* fast servers.
         Server i and the members of A map it.
Shuffle  For each set S of r* + 1 fast servers and each j, slow server i multicasts to S the XOR,
         over k in S, of the value of k's j-th function on the batch (i, S ∖ {k}).
Reduce   Receiver k has mapped every term but its own, and XORs them away.

So r = r* + 1 and L = (1 − r*/a)/(r* + 1). With a = 3, b = 2 and r* = 2:

    batch   f1  f2  f3  s1  s2          v(batch, function), and f1 reduces function 0
      0     ■   ■       ■
      1     ■       ■   ■               s1 sends v(0, 2) ⊕ v(1, 1) ⊕ v(2, 0)
      2         ■   ■   ■
      3     ■   ■           ■
      4     ■       ■       ■           s2 sends v(3, 2) ⊕ v(4, 1) ⊕ v(5, 0)
      5         ■   ■       ■

The sets are the same for every slow server, so `array` lists them once, as a table with a column
for each fast server. A *row* is a set A, and a *clique* is the cells that one XOR serves. `plan`
gives each slow server a copy. Other schemes in which slow servers send differ only in their array.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Array, Binomial, Clique, Count, Quantity, Scheme, SchemeInstance

#: A set of servers, as their numbers in rising order.
Subset = tuple[int, ...]


def array(a: int, r_star: int) -> Array:
    """A row for each set A, and a clique for each set S, in which k wants the row S ∖ {k}."""
    rows = list(combinations(range(a), r_star))
    row_of = {A: row for row, A in enumerate(rows)}
    cliques = []
    for S in combinations(range(a), r_star + 1):
        cliques.append([(row_of[without(S, k)], k) for k in reversed(S)])
    return Array(rows, cliques)


def without(S: Subset, k: int) -> Subset:
    """S ∖ {k}."""
    return tuple([server for server in S if server != k])


def count(a: Quantity, r_star: Quantity, binomial: Binomial) -> Count:
    return Count(rows=binomial(a, r_star), cliques=binomial(a, r_star + 1), clique_size=r_star + 1)


SCHEMES = [Scheme("asymmetric", "slow", lambda a: range(a + 1), array, count)]


def plan(instance: SchemeInstance) -> Plan:
    """The servers, batches and messages. A fractional r* is two whole ones, on shares of input."""
    fast = with_functions(fast_servers(instance.a), instance.functions)
    slow = slow_servers(instance.b)
    batches: list[Batch] = []
    messages: list[Message] = []
    for r_star, share in instance.mix.items():
        rows, cliques = instance.scheme.array(instance.a, r_star)
        batch_share = share / (len(slow) * len(rows))
        fast_mappers = [names_of(A, fast) for A in rows]
        xors = list(xors_of(cliques, fast))
        for slow_server in slow:
            batch_of_row = []
            for mappers in fast_mappers:
                batch_of_row.append(len(batches))
                batches.append(Batch(batch_share, (*mappers, slow_server.name)))
            for xor in xors:
                messages.append(Message(slow_server.name, xor.receivers, xor.terms(batch_of_row)))
    return Plan((*fast, *slow), tuple(batches), tuple(messages))


def fast_servers(a: int) -> list[Server]:
    return [Server(f"f{k + 1}", "fast") for k in range(a)]


def slow_servers(b: int) -> list[Server]:
    return [Server(f"s{i + 1}", "slow") for i in range(b)]


def with_functions(servers: Sequence[Server], N: int) -> list[Server]:
    """The servers with N functions dealt out. If N is uneven, the first get one more."""
    each, extra = divmod(N, len(servers))
    reducers = []
    start = 0
    for k, server in enumerate(servers):
        stop = start + each
        if k < extra:
            stop += 1
        reducers.append(replace(server, reduces=tuple(range(start, stop))))
        start = stop
    return reducers


def names_of(numbers: Sequence[int], servers: Sequence[Server]) -> tuple[str, ...]:
    return tuple([servers[k].name for k in numbers])


class CliqueXor(NamedTuple):
    """The XOR for one set S and one j, on whichever batches stand for the array's rows."""

    receivers: tuple[str, ...]
    #: The row and the function that each receiver wants.
    wanted: list[tuple[int, int]]
    #: The members of S that have no j-th function, because N is uneven.
    idle: tuple[str, ...]

    def terms(self, batch_of_row: Sequence[int]) -> tuple[Term, ...]:
        return tuple([Term(batch_of_row[row], function) for row, function in self.wanted])


def xors_of(cliques: Sequence[Clique], reducers: Sequence[Server]) -> Iterator[CliqueXor]:
    """For each clique, the XOR of its members' first functions, that of their second, and so on."""
    for clique in cliques:
        most_functions = max(len(reducers[k].reduces) for _, k in clique)
        for j in range(most_functions):
            receivers = []
            wanted = []
            idle = []
            for row, k in clique:
                server = reducers[k]
                if j < len(server.reduces):
                    receivers.append(server.name)
                    wanted.append((row, server.reduces[j]))
                else:
                    idle.append(server.name)
            yield CliqueXor(tuple(receivers), wanted, tuple(idle))
