import re
from dataclasses import replace
from fractions import Fraction

import pytest

from design import InputError, build, schemes
from design.formula import derive
from design.parameters import choose_r_star, missing, resolve


@pytest.mark.parametrize("lam", [0.6, Fraction(3, 5), "0.6", "3/5", "60%", "0,6", " 60 % ", ".60"])
def test_numbers_as_people_type_them(lam, caplog):
    assert resolve("5", lam, r_star="2").a == 3
    assert not caplog.text


def test_a_float_means_the_simple_fraction_that_it_is_nearest_to(caplog):
    for K in range(2, 40):
        for a in range(1, K):
            instance = resolve(K, a / K, beta=str((K - a) / a))
            assert (instance.a, instance.r_star) == (a, 1)
    assert resolve(5, 0.6, r_star=4 / 3).r_star == Fraction(4, 3)
    assert resolve(5, 0.6, r_star="1.333333333333").r_star == Fraction("1.333333333333")
    assert not caplog.text


@pytest.mark.parametrize(
    ("arguments", "a", "r_star", "notice"),
    [
        ({"K": 5, "lam": 0.6}, 3, 2, "chose r* = 2"),
        ({"K": 8, "lam": 0.5}, 4, 2, "chose r* = 2"),
        ({"K": 5, "lam": 0.8}, 4, 3, "chose r* = 3"),
        ({"K": 2, "lam": 0.5}, 1, 0, "chose r* = 0"),
        ({"K": 18, "lam": 0.5, "scheme": "resolvable"}, 9, 3, "chose r* = 3"),
        ({"K": 5, "lam": 0.6, "beta": 1.33}, 3, 2, "taken as 4/3"),
        ({"K": 5, "lam": 0.6, "beta": "0,67"}, 3, 1, "taken as 2/3"),
        ({"K": 6, "lam": 0.33, "r_star": 1}, 2, 1, "taken as 1/3"),
        ({"K": 6, "lam": "67%", "r_star": 1}, 4, 1, "taken as 2/3"),
        ({"K": 5, "lam": 0.6, "beta": 9}, 3, 3, "capped at 2"),
        ({"K": 5, "lam": 0.6, "beta": 1.3}, 3, Fraction(39, 20), None),
        ({"K": 5, "lam": 0.6, "beta": "1.30"}, 3, Fraction(39, 20), None),
        ({"K": 5, "lam": 0.6, "beta": 2}, 3, 3, None),
    ],
)
def test_what_is_chosen_is_said(arguments, a, r_star, notice, caplog):
    instance = resolve(**arguments)
    assert (instance.a, instance.r_star) == (a, r_star)
    assert notice in caplog.text if notice else not caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lam": 0.5}, "2/5 (0.4) and 3/5 (0.6)"),
        ({"K": 6, "lam": 0.3}, "1/6 (0.1667) and 1/3"),
        ({"lam": 0.01}, "1/5 (0.2) and 2/5"),
        ({"lam": 1}, '`scheme="conventional"` with `r`'),
        ({"lam": None}, "give `lam`"),
        ({"lam": 0}, "above 0"),
        ({"lam": 60}, "at most 1"),
        ({"lam": "nan"}, "must be a number"),
        ({"lam": "3/0"}, "must be a number"),
        ({"lam": "1e-999999999"}, "must be a number"),
        ({"K": 5.5}, "K must be a whole number"),
        ({"K": True}, "K must be a number"),
        ({"K": 10**9}, "from 1 to 10,000"),
        ({"M": "1,000"}, "ambiguous"),
        ({"N": 0}, "N must be a whole number"),
        ({"beta": -1}, "at least 0"),
        ({"beta": 1, "r_star": 1}, "not both"),
        ({"r_star": 4}, "from 0 to 3"),
        ({"r": 2}, "takes `r_star`"),
        ({"scheme": "Conventional"}, "needs `r`"),
        ({"scheme": "conventional", "r_star": 2}, "takes `r`"),
        ({"scheme": "resolvable", "K": 1, "lam": 1, "r": 1}, "no resolvable scheme on 1 server"),
        ({"scheme": "conventional", "r": 6}, "from 1 to 5"),
        ({"scheme": "resolvable", "r_star": 2}, "one of 1, 3"),
        ({"scheme": "best"}, "one of asymmetric, conventional"),
    ],
)
def test_refusals_name_the_cause(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build(**{"K": 5, "lam": 0.6, **arguments})


@pytest.mark.parametrize(
    ("given", "needed"),
    [
        ({}, ["K", "lam"]),
        ({"K": "8", "beta": "2"}, ["lam"]),
        ({"K": 8, "lam": "1/2"}, []),
        ({"scheme": "conventional"}, ["K", "r"]),
        ({"scheme": "resolvable", "K": 8}, ["lam"]),
        ({"scheme": "resolvable", "K": 8, "r": 2}, []),
        ({"scheme": "resolvable", "K": 8, "lam": 1}, ["r"]),
    ],
)
def test_partly_given_arguments_say_what_they_lack(given, needed):
    assert missing(given) == needed


def test_no_r_star_is_chosen_for_a_scheme_that_has_none():
    scheme = replace(schemes.named("asymmetric"), levels=lambda a: ())
    with pytest.raises(InputError, match="no asymmetric scheme on 3 fast servers"):
        choose_r_star(scheme, 3, 2, None, None)


def test_a_plan_past_the_limit_is_refused_with_its_size_and_a_smaller_scheme():
    with pytest.raises(InputError, match=r'3,695,120 batches.*`scheme="resolvable", r_star=10` '):
        build(40, 0.5, r_star=10)
    with pytest.raises(InputError, match=r"e\+\d+ batches"):
        build(10_000, 0.5, r_star=2500)


def test_ten_times_the_benchmark_is_well_within_the_limit():
    assert resolve(24, "2/3", r_star=5, N=16 * 50).size.fits()


def test_uneven_files_pad_messages():
    plan = build(5, 0.6, r_star=2, M=7)
    assert [list(files) for files in plan.files] == [[0, 1], [2], [3], [4], [5], [6]]
    assert plan.load == Fraction(2 + 1, 7 * 3)
    assert (derive(plan).value, derive(plan).exact) == (Fraction(1, 9), False)


def test_fewer_files_than_batches_leaves_batches_out(caplog):
    plan = build(5, 0.6, r_star=2, M=4)
    assert [batch.share for batch in plan.batches] == [Fraction(1, 4)] * 4
    assert [len(message.terms) for message in plan.messages] == [3, 1]
    assert "only 4 of 6 batches" in caplog.text


def test_uneven_functions_give_shorter_sums():
    plan = build(5, 0.6, r_star=2, N=4)
    assert [server.reduces for server in plan.servers[:3]] == [(0, 1), (2,), (3,)]
    assert plan.load == Fraction(4, 6 * 4)
    assert plan.files is None
