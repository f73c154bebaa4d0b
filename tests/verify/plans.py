"""Plans for tests: fixed, random and mutated."""

import random
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from design import Batch, Message, Plan, Server, Term

CASES = Path(__file__).parent.parent / "cases"
FORWARDING = CASES / "forwarding.plan.json"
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


def chain(length, absolute=True):
    rows = [(b, b + 1) for b in range(length - 1)] + [(length // 3,)] * absolute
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


def random_version_2(rng, sums):
    """Several reducers, uneven pieces, and senders that pass on XORs of what they have heard."""
    names = ["a", "b", "c", "d"][: rng.randint(3, 4)]
    owners = [rng.sample(names, rng.choice([1, 1, 2])) for _ in range(rng.randint(1, 2))]
    reduces = {n: tuple(f for f, some in enumerate(owners) if n in some) for n in names}
    servers = tuple(Server(name, "fast", reduces[name]) for name in names)
    sizes = [rng.randint(1, 4) for _ in range(rng.randint(1, 2) if sums else 1)]
    batches = tuple(
        Batch(Fraction(1, size), tuple(rng.sample(names, rng.randint(1, len(names) - 1))), job)
        for job, size in enumerate(sizes)
        for _ in range(size)
    )
    terms = [piece for f in range(len(owners)) for piece in _random_pieces(rng, batches, f, sums)]
    xors = {
        n: [{t} for t in terms if all(n in batches[b].mappers for b in t.batches)] for n in names
    }
    messages = []
    for _ in range(rng.randint(len(terms), 4 * len(terms))):
        sender, xor = rng.choice(names), set()
        pool = xors[sender] if xors[sender] and rng.random() < 0.98 else [{t} for t in terms]
        for chosen in rng.choices(pool, k=rng.choice([1, 1, 2, 3])):
            xor ^= chosen
        if xor:
            others = [name for name in names if name != sender or rng.random() < 0.05]
            receivers = rng.sample(others, rng.choice([len(others), rng.randint(1, len(others))]))
            messages.append(Message(sender, tuple(receivers), tuple(sorted(xor))))
            for name in receivers:
                xors[name].append(xor)
    return Plan(servers, batches, tuple(messages), sums=sums, forwarding=True)


def _random_pieces(rng, batches, function, sums):
    values = {(b,) for b in range(len(batches)) if not sums or rng.random() < 0.85}
    for one in rng.choices(batches, k=3 * sums):
        job = [b for b, batch in enumerate(batches) if batch.job == one.job]
        values.add(tuple(sorted(rng.sample(job, rng.randint(1, len(job))))))
    for first, *plus in sorted(values):
        parts = rng.choice([1, 1, 1, 2, 4])
        cuts = sorted({0, parts, rng.randint(0, parts), rng.randint(0, parts)})
        for start, end in pairwise(cuts):
            yield Term(first, function, start, parts, end - start, tuple(plus))


def summed(batches, rows, mapped=()):
    """As `one_receiver`, with sums: each row is an XOR of tuples of batches."""
    terms = (tuple(Term(first, 0, plus=tuple(plus)) for first, *plus in row) for row in rows)
    messages = tuple(Message("s", ("r",), row) for row in terms)
    return replace(one_receiver(batches, [], mapped), messages=messages, sums=True)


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
            replace(
                plan, messages=(message, *plan.messages[:number], *plan.messages[number + 1 :])
            ),
            replace(plan, batches=tuple(batches)) if batches[batch].mappers else plan,
            with_message(plan, number, terms=message.terms[1:] or message.terms),
            with_message(plan, number, terms=mixed or message.terms),
            with_message(plan, number, receivers=message.receivers[1:] or message.receivers),
            with_message(plan, number, receivers=(*message.receivers, *idle[:1])),
            with_message(plan, number, sender=rng.choice(idle or [message.sender])),
        ]
    )


def renamed(plan, names):
    def new(old):
        return tuple(names.get(name, name) for name in old)

    return Plan(
        tuple(replace(s, name=names.get(s.name, s.name)) for s in plan.servers),
        tuple(replace(b, mappers=new(b.mappers)) for b in plan.batches),
        tuple(Message(*new([m.sender]), new(m.receivers), m.terms) for m in plan.messages),
    )
