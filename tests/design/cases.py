"""Plans that several test files use."""

from fractions import Fraction
from pathlib import Path

from design import Batch, Message, Plan, Server, Term, build, schemes

CASES = Path(__file__).parents[1] / "cases"
K5 = CASES / "k5.plan.json"

ARRAY = """\
* * 1 2
* 1 * 3
* 2 3 *
1 * * 4
2 * 4 *
3 4 * *
"""


def every_small_instance(largest=7):
    """The arguments of `build` for every scheme, K, λ and whole level."""
    for scheme in schemes.every():
        for K in range(2, largest + 1):
            if scheme.senders == "peers":
                for r in scheme.levels(K):
                    yield {"scheme": scheme.name, "K": K, "r": r}
                continue
            for a in range(1, K):
                for t in scheme.levels(a):
                    yield {"scheme": scheme.name, "K": K, "lam": Fraction(a, K), "r_star": t}


def small_plans(largest=7):
    return (build(**arguments) for arguments in every_small_instance(largest))


def named(*names):
    """A plan in which the first server reduces what the second sends."""
    first, second = names
    return Plan(
        (Server(first, "fast", (0,)), Server(second, "slow")),
        (Batch(Fraction(1), (second,)),),
        (Message(second, (first,), (Term(0, 0),)),),
    )
