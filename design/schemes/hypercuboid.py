"""The hypercuboid scheme (Woolsey, Chen and Ji, arXiv:1902.10738), for unequal servers.

The servers form r groups, of sizes x₁…x_r. A batch is a word that picks one server from each
group, and those servers map it. They also exchange values: each lacks the batches that differ
from the word only in its own group. A server in a smaller group maps more and reduces more, so
that all lack equally many values.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import count as count_from
from itertools import islice, product
from math import lcm, prod

from design import limits
from design.errors import InputError
from design.exchange import exchange
from design.plan import Batch, Message, Plan, Server, Term
from design.scheme import Algebra, Family, Parameter, Quantity, Shape, Totals
from design.schemes.resolvable import Word

# Each group at least doubles the batches.
_MOST_GROUPS = limits.MAX_SIZE.batches.bit_length() - 1


def shape(groups: Sequence[int]) -> Shape:
    if not 2 <= len(groups) <= _MOST_GROUPS or min(groups) < 2:
        raise InputError(
            f"`groups` must be from 2 to {_MOST_GROUPS} sizes of at least 2, such as 2,2,3; "
            f"got {','.join(map(str, groups)):.60}"
        )
    N = sum(x * h for x, h in zip(groups, _functions_each(groups), strict=True))
    storage = []
    for x in groups:
        storage += [Fraction(1, x)] * x
    return Shape(sum(groups), len(groups), N, storage=storage)


def _functions_each(groups: Sequence[int]) -> list[int]:
    """The least numbers of functions that are in proportion to 1/(x − 1)."""
    block = lcm(*(x - 1 for x in groups))
    return [block // (x - 1) for x in groups]


def plan(names: Sequence[str], groups: Sequence[int]) -> Plan:
    servers: list[Server] = []
    grid = []  # the servers of each group
    functions = count_from()
    for x, h in zip(groups, _functions_each(groups), strict=True):
        for _ in range(x):
            servers.append(Server(names[len(servers)], "fast", tuple(islice(functions, h))))
        grid.append(servers[-x:])
    number = {word: i for i, word in enumerate(product(*map(range, groups)))}
    share = Fraction(1, len(number))
    batches: list[Batch] = []
    messages: list[Message] = []
    for word in number:
        members = tuple(grid[i][a].name for i, a in enumerate(word))
        batches.append(Batch(share, members))
        blocks = [_lacked(word, i, group, number) for i, group in enumerate(grid)]
        for wanted in zip(*blocks, strict=True):
            messages += exchange(members, wanted)
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def _lacked(word: Word, i: int, group: list[Server], number: dict[Word, int]) -> Iterator[Term]:
    """What the word's server in group i needs from the batches that differ only there."""
    for other in range(len(group)):
        if other != word[i]:
            batch = number[*word[:i], other, *word[i + 1 :]]
            yield from (Term(batch, function) for function in group[word[i]].reduces)


def count(_: Algebra, N: Quantity, groups: Sequence[Quantity]) -> Totals:
    r = len(groups)
    batches = prod(groups)
    block = N / sum(x / (x - 1) for x in groups)
    messages = batches * block * r
    return Totals(batches, messages, messages * (r - 1), messages / (r - 1), batches * N)


def _nearly_equal(K: int, r: int) -> dict[str, list[int]]:
    if r > _MOST_GROUPS:
        return {}
    size, larger = divmod(K, r)
    return {"groups": [size] * (r - larger) + [size + 1] * larger}


PARAMETERS = (Parameter("groups", "Sizes of the groups of servers, as 2,2,3", many=True),)
SCHEMES = [Family("hypercuboid", PARAMETERS, shape, plan, count, compared=_nearly_equal)]
