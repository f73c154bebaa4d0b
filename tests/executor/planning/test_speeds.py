from fractions import Fraction

from executor.planning.cluster import Member
from executor.planning.speeds import fastest_first, suggest


def measured(*speeds):
    return {Member(f"w{n}", f"address{n}"): speed for n, speed in enumerate(speeds, 1)}


def test_the_widest_gap_gives_lambda_and_beta():
    found = suggest(measured(10, 31, 11, 30, 10, 29, 9, 30))
    assert [worker.name for worker in found.fast] == ["w2", "w4", "w6", "w8"]
    assert (found.lam, found.beta, found.r_star) == (Fraction(1, 2), 3, 3)


def test_workers_that_are_alike_keep_their_order():
    speeds = measured(10, 12, 9, 11, 13)
    assert fastest_first(speeds) == list(speeds)
    assert (suggest(speeds).lam, suggest(speeds).beta) == (Fraction(3, 5), 1)


def test_a_large_cluster_is_not_given_a_huge_plan():
    assert suggest(measured(*[50] * 50, *[10] * 50)).r_star == 1
