"""Published schemes that only the catalogue builds. Each is written straight as a plan."""

import random
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain, combinations, pairwise, product

from msgspec.structs import replace

from design.builder import build
from design.exchange import exchange
from design.plan import Batch, Message, Plan, Server, Term
from design.schemes.asymmetric import names_of, without
from design.schemes.resolvable import Word


def d3c(K: int, r: int, g: int) -> Plan:
    """Store each batch on a set S of r servers, but code only among a set T of g of them."""
    names = [f"f{k + 1}" for k in range(K)]
    pairs = []
    for S in combinations(range(K), r):
        pairs += [(S, T) for T in combinations(S, g)]
    number = {pair: batch for batch, pair in enumerate(pairs)}
    messages: list[Message] = []
    for storing in combinations(range(K), r + 1):
        for coding in combinations(storing, g + 1):
            wanted = [Term(number[without(storing, k), without(coding, k)], k) for k in coding]
            messages += exchange([names[k] for k in coding], wanted)
    servers = [Server(name, "fast", (k,)) for k, name in enumerate(names)]
    batches = [Batch(Fraction(1, len(pairs)), names_of(S, servers)) for S, _ in pairs]
    return Plan(tuple(servers), tuple(batches), tuple(messages))


def star(K: int, r: int) -> Plan:
    """The conventional messages go up to an access point, which decodes none of them.

    For each r + 1 servers it multicasts the XORs of adjacent messages. A server knows its own
    message, and so gets all the others from r multicasts.
    """
    plan = build(K, r=r, scheme="conventional")
    messages = []
    for start in range(0, len(plan.messages), r + 1):
        group = plan.messages[start : start + r + 1]
        members = tuple(message.sender for message in group)
        messages += [replace(message, receivers=("ap",)) for message in group]
        messages += [Message("ap", members, x.terms + y.terms) for x, y in pairwise(group)]
    servers = (*plan.servers, Server("ap", "slow"))
    return Plan(servers, plan.batches, tuple(messages), forwarding=True)


def racks(K: int, P: int, r: int) -> Plan:
    """One server of each of the P racks forms a layer, and each layer maps a slice of the input.

    A layer runs the conventional scheme, in which a server stands for its whole rack. It then
    passes each value on to the server of its rack that reduces it.
    """
    height = K // P
    servers = [Server(f"f{k + 1}", "fast", (k,), f"rack{k // height + 1}") for k in range(K)]
    across = build(P, r=r, N=K, scheme="conventional")  # its server p reduces rack p's functions
    batches: list[Batch] = []
    messages: list[Message] = []
    for layer in range(height):
        name = {}
        for rack, server in zip(across.servers, servers[layer::height], strict=True):
            name[rack.name] = server.name
        first = len(batches)
        for batch in across.batches:
            batches.append(Batch(batch.share / height, tuple(map(name.__getitem__, batch.mappers))))
        for message in across.messages:
            terms = tuple(replace(term, batch=first + term.batch) for term in message.terms)
            receivers = tuple(map(name.__getitem__, message.receivers))
            messages.append(Message(name[message.sender], receivers, terms))
    for number, batch in enumerate(batches):
        layer = number // len(across.batches)
        for k, server in enumerate(servers):
            relay = servers[k - k % height + layer].name
            if relay != server.name:
                parts = 1 if relay in batch.mappers else r
                for part in range(parts):
                    messages.append(Message(relay, (server.name,), (Term(number, k, part, parts),)))
    return Plan(tuple(servers), tuple(batches), tuple(messages), forwarding=True)


def hypercube(K: int, r: int) -> Plan:
    """Batches and functions are both words of r symbols below K/r.

    The server (i, a) maps the batches, and reduces the functions, that have a at position i.
    """
    x = K // r
    words = list(product(range(x), repeat=r))
    names = [[f"f{i * x + a + 1}" for a in range(x)] for i in range(r)]
    servers = []
    for i, a in product(range(r), range(x)):
        reduces = [function for function, word in enumerate(words) if word[i] == a]
        servers.append(Server(names[i][a], "fast", tuple(reduces)))
    batches = [Batch(Fraction(1, len(words)), _named(names, word)) for word in words]
    messages = (*_swaps(names, words), *_mixtures(names, words))
    return Plan(tuple(servers), tuple(batches), messages)


def _named(names: list[list[str]], word: Word) -> tuple[str, ...]:
    return tuple(names[i][a] for i, a in enumerate(word))


def _swaps(names: list[list[str]], words: list[Word]) -> Iterator[Message]:
    """Where words t and d agree somewhere, that server holds v(t, d) and v(d, t), and XORs them."""
    for t, d in combinations(range(len(words)), 2):
        first = set(_named(names, words[t]))
        second = set(_named(names, words[d]))
        if holders := first & second:
            yield Message(min(holders), tuple(sorted(first ^ second)), (Term(t, d), Term(d, t)))


def _mixtures(names: list[list[str]], words: list[Word]) -> Iterator[Message]:
    """The other values join opposite corners of a cube that has two symbols in each position."""
    r = len(names)
    number = {word: n for n, word in enumerate(words)}
    parts = 2 * r - 1
    code = _cube_code(r)
    for sides in product(combinations(range(len(names[0])), 2), repeat=r):
        corners = [number[word] for word in product(*sides)]
        pieces = []
        for t, d in zip(corners, reversed(corners), strict=True):
            pieces += [Term(t, d, part, parts) for part in range(parts)]
        members = []
        for i, side in enumerate(sides):
            members += [names[i][a] for a in side]
        for sender, rows in zip(members, code, strict=True):
            receivers = tuple(name for name in members if name != sender)
            for row in rows:
                terms = tuple(piece for bit, piece in enumerate(pieces) if row >> bit & 1)
                yield Message(sender, receivers, terms)


def _cube_code(r: int) -> list[list[int]]:
    """For each of a cube's 2r servers, 2^(r − 1) XORs of the pieces that it holds, as bit sets.

    Each server hears exactly as many XORs as it lacks pieces, so they must be independent.
    Random ones are redrawn, one at a time, until they are.
    """
    parts = 2 * r - 1
    whole_value = 2**parts - 1
    held = [0] * (2 * r)  # server 2i + side holds the corners that have that side at position i
    for n, corner in enumerate(product((0, 1), repeat=r)):
        for i, side in enumerate(corner):
            held[2 * i + side] |= whole_value << (n * parts)
    rng = random.Random(0)
    each = 2 ** (r - 1)
    bits = parts * 2**r
    code = [[rng.getrandbits(bits) & mask for _ in range(each)] for mask in held]

    def shortfall() -> int:
        rows = list(chain(*code))
        return sum(parts * each - _rank([row & ~mask for row in rows]) for mask in held)

    least = shortfall()
    while least:
        k = rng.randrange(2 * r)
        n = rng.randrange(each)
        before = code[k][n]
        code[k][n] = rng.getrandbits(bits) & held[k]
        now = shortfall()
        if now <= least:
            least = now
        else:
            code[k][n] = before
    return code


def _rank(rows: Sequence[int]) -> int:
    basis: list[int] = []
    for row in rows:
        for kept in basis:
            row = min(row, row ^ kept)
        if row:
            basis.append(row)
    return len(basis)
