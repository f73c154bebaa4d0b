"""Plans for tests, and a judge of them that shares no code with the prover."""

import random
from fractions import Fraction
from pathlib import Path

from msgspec.structs import replace

from design import Batch, Message, Plan, Server, Term

CASES = Path(__file__).parent.parent / "cases"
K5 = CASES / "k5.plan.json"
REFERENCE = "--K 5 --lambda 0.6"


def one_receiver(batches, rows, mapped=()):
    """`s` maps everything and sends `r` the XOR of the batches in each row."""
    return Plan(
        (Server("r", "fast", (0,)), Server("s", "slow")),
        tuple(
            Batch(Fraction(1, batches), ("r", "s") if b in mapped else ("s",))
            for b in range(batches)
        ),
        tuple(Message("s", ("r",), tuple(Term(b, 0) for b in row)) for row in rows),
    )


def chain(length, anchored=True):
    rows = [(b, b + 1) for b in range(length - 1)] + [(length // 3,)] * anchored
    random.Random(0).shuffle(rows)
    return one_receiver(length, rows)


def dense(size, messages):
    rng = random.Random(0)
    return one_receiver(size, [rng.sample(range(size), size // 2 | 1) for _ in range(messages)])


def with_message(plan, number, **changes):
    messages = list(plan.messages)
    messages[number] = replace(messages[number], **changes)
    return replace(plan, messages=tuple(messages))


def random_plan(rng):
    """Uneven shares, cut values, any sender, and messages that must often be combined."""
    names = ["a", "b", "c", "d"][: rng.randint(2, 4)]
    owners = [rng.choice(names) for _ in range(rng.randint(1, 3))]
    reduces = {n: tuple(f for f, owner in enumerate(owners) if owner == n) for n in names}
    servers = tuple(Server(n, "fast" if reduces[n] else "slow", reduces[n]) for n in names)
    weights = [rng.randint(1, 3) for _ in range(rng.randint(1, 4))]
    batches = tuple(
        Batch(Fraction(w, sum(weights)), tuple(rng.sample(names, rng.randint(1, len(names)))))
        for w in weights
    )
    terms = [
        Term(b, f, part, parts)
        for b in range(len(batches))
        for f in range(len(owners))
        for parts in [rng.choice([1, 1, 2, 3])]
        for part in range(parts)
    ]
    messages = []
    for _ in range(rng.randint(0, 3 * len(terms))):
        sender = rng.choice(names)
        honest = rng.random() < 0.98
        pool = [t for t in terms if sender in batches[t.batch].mappers or not honest]
        others = [name for name in names if name != sender]
        if pool:
            receivers = rng.sample(others, rng.choice([len(others), rng.randint(1, len(others))]))
            chosen = rng.sample(pool, rng.randint(1, min(4, len(pool))))
            messages.append(Message(sender, tuple(receivers), tuple(chosen)))
    return Plan(servers, batches, tuple(messages))


def mutate(plan, rng):
    """One slip of the kind that a paper's table might have. Some slips do no harm."""
    number = rng.randrange(len(plan.messages))
    message, other = plan.messages[number], rng.choice(plan.messages)
    idle = [s.name for s in plan.servers if s.name not in (message.sender, *message.receivers)]
    mixed = tuple(sorted(set(message.terms) ^ set(other.terms)))
    batch = rng.randrange(len(plan.batches))
    batches = list(plan.batches)
    batches[batch] = replace(batches[batch], mappers=batches[batch].mappers[1:] or tuple(idle[:1]))
    return rng.choice(
        [
            replace(plan, messages=plan.messages[:number] + plan.messages[number + 1 :]),
            replace(plan, messages=(*plan.messages, message)),
            replace(plan, batches=tuple(batches)) if batches[batch].mappers else plan,
            with_message(plan, number, terms=message.terms[1:] or message.terms),
            with_message(plan, number, terms=mixed or message.terms),
            with_message(plan, number, receivers=message.receivers[1:] or message.receivers),
            with_message(plan, number, receivers=(*message.receivers, *idle[:1])),
            with_message(plan, number, sender=rng.choice(idle or [message.sender])),
        ]
    )


def all_terms(plan):
    cuts = {(t.batch, t.function): t.parts for m in plan.messages for t in m.terms}
    return [
        Term(b, f, part, cuts.get((b, f), 1))
        for b in range(len(plan.batches))
        for f in range(plan.functions)
        for part in range(cuts.get((b, f), 1))
    ]


def expected_failures(plan):
    """(server, batch, function) of all that fails, by GF(2) rank over each server's whole view."""
    bit = {term: 1 << place for place, term in enumerate(all_terms(plan))}
    failures = {
        (m.sender, t.batch, t.function)
        for m in plan.messages
        for t in m.terms
        if m.sender not in plan.batches[t.batch].mappers
    }
    for server in plan.servers:
        vectors = [bit[t] for t in bit if server.name in plan.batches[t.batch].mappers]
        for message in plan.messages:
            if server.name in message.receivers:
                vectors.append(sum(bit[t] for t in bit if message.terms.count(t) % 2))
        basis = []
        for vector in vectors:
            if rest := _reduce(vector, basis):
                basis.append(rest)
        failures |= {
            (server.name, t.batch, t.function)
            for t in bit
            if t.function in server.reduces and _reduce(bit[t], basis)
        }
    return failures


def _reduce(vector, basis):
    for row in basis:
        vector = min(vector, vector ^ row)
    return vector


def xor(terms, contents):
    """Contents are integers, low bit first, so that padding with zeros is free."""
    total = 0
    for term in terms:
        total ^= contents[term]
    return total


def sees(plan, server, contents):
    mapped = [c for t, c in contents.items() if server in plan.batches[t.batch].mappers]
    return mapped, [xor(m.terms, contents) for m in plan.messages if server in m.receivers]


def renamed(plan, names):
    def new(old):
        return tuple(names.get(name, name) for name in old)

    return Plan(
        tuple(replace(s, name=names.get(s.name, s.name)) for s in plan.servers),
        tuple(replace(b, mappers=new(b.mappers)) for b in plan.batches),
        tuple(Message(*new([m.sender]), new(m.receivers), m.terms) for m in plan.messages),
    )
