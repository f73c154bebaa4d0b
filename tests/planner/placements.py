"""Placements for tests. Servers are letters, and a string is a set of them."""

from fractions import Fraction
from string import ascii_lowercase

from design import Batch, Plan, Server


def placement(servers, reducers, batches):
    """`reducers` has a set for each function, and `batches` a set and a share for each batch."""
    return Plan(
        tuple(
            Server(name, "fast", tuple(f for f, group in enumerate(reducers) if name in group))
            for name in servers
        ),
        tuple(Batch(Fraction(share), tuple(mappers)) for mappers, share in batches),
        (),
    )


def random_placement(rng, K, most_reducers=1, files=None, largest=9):
    servers = ascii_lowercase[:K]
    sizes = [rng.randint(1, largest) for _ in range(files or rng.randint(3, 8))]
    batches = [(rng.sample(servers, rng.randint(2, 3)), Fraction(n, sum(sizes))) for n in sizes]
    reducers = [rng.sample(servers, rng.randint(1, most_reducers)) for _ in range(K)]
    return placement(servers, reducers, batches)
