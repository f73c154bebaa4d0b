"""Every scheme over small parameters is built, proved, and decoded by its own steps."""

import random
from fractions import Fraction
from itertools import pairwise

import pytest

import design
from design import schemes
from tests.verify.judge import judge
from verify import prove
from verify.report import formulas
from verify.report.one_plan import parameters


def borne_out(plan):
    return formulas.borne_out(plan, parameters(plan))


def settings(scheme):
    """The arguments of `build` for each K, λ and level, and halfway between adjacent levels."""
    for K in range(2, 8):
        for a in [K] if scheme.senders == "peers" else range(1, K):
            whole = list(scheme.levels(a))
            halves = [low + Fraction(1, 2) for low, high in pairwise(whole) if high == low + 1]
            level = "r" if scheme.senders == "peers" else "r_star"
            for t in whole + halves:
                yield {"scheme": scheme.name, "K": K, "lam": Fraction(a, K), level: t}


WITH_ARRAYS = [scheme for scheme in schemes.every() if scheme not in schemes.families()]
every_scheme = pytest.mark.parametrize(
    "scheme",
    WITH_ARRAYS,
    ids=lambda scheme: f"{scheme.name}, {scheme.senders} send",
)


@every_scheme
def test_even_plans_are_proved_and_have_the_derived_load(scheme):
    for arguments in settings(scheme):
        plan = design.build(**arguments)
        proof = prove(plan)
        assert (proof.verdict, proof.waste) == ("proved", ()), arguments
        assert borne_out(plan).value == plan.load, arguments
        if scheme.name in ("asymmetric", "conventional"):
            assert plan.load == plan.lower_bound, arguments


@every_scheme
def test_uneven_plans_and_their_recoveries_decode(scheme):
    rng = random.Random(8)
    for arguments in rng.choices(list(settings(scheme)), k=12):
        plan = design.build(**arguments, M=rng.randint(1, 40), N=rng.randint(1, 8))
        assert judge(plan, rng), arguments
        assert borne_out(plan), arguments
        assert borne_out(design.build(**arguments, N=plan.functions)), arguments
        fast = [server for server in plan.servers if server.role == "fast"]
        if len(fast) > 1 and all(len(batch.mappers) > 1 for batch in plan.batches):
            assert judge(design.recover(plan, [rng.choice(plan.servers).name]), rng), arguments
