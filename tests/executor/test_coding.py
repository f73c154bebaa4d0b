"""Plans of every kind, on real data, with no cluster."""

import random
from fractions import Fraction
from itertools import combinations

import pytest

import design
from design import Batch, Message, Plan, Server, Term
from executor.errors import RunFailed
from executor.jobs.sort import Sort
from executor.jobs.wordcount import WordCount
from tests.executor.data import K5, joined, sorted_records, word_counts, write_records
from tests.executor.simulation import nodes_of, reduce, shuffle, simulate
from verify import prove

SCHEMES = [
    *({"K": 5, "lam": "3/5", "r_star": r} for r in (0, 1, "3/2", 2, 3)),
    {"K": 6, "lam": "2/3", "r_star": 2, "N": 7, "M": 17},
    {"K": 6, "lam": "1/2", "r_star": 1, "scheme": "uncoded"},
    {"K": 8, "lam": "3/4", "r_star": 3, "scheme": "resolvable"},
    {"K": 6, "r": 3, "scheme": "resolvable"},
    *({"K": 5, "r": r, "scheme": "conventional"} for r in (1, 2, "5/2", 5)),
]


@pytest.mark.parametrize("parameters", SCHEMES, ids=str)
def test_every_scheme_runs_both_jobs(parameters, text, records):
    plan = design.build(**parameters)
    assert dict(simulate(plan, WordCount(), text, rounds=2)) == word_counts(text)
    assert b"".join(simulate(plan, Sort(), records, rounds=3)) == sorted_records(joined(records))


def random_plan(chance):
    """Random sums from one server that holds everything, so receivers must combine them."""
    batches = [Batch(Fraction(n, 6), ("s", *chance.sample("ab", n % 2))) for n in (1, 2, 3)]
    cuts = {(b, f): chance.choice([1, 1, 2, 3]) for b in range(3) for f in range(2)}
    terms = [Term(*value, part, parts) for value, parts in cuts.items() for part in range(parts)]
    sums = (tuple(chance.sample(terms, chance.randint(1, 3))) for _ in range(2 * len(terms)))
    servers = Server("a", "fast", (0,)), Server("b", "fast", (1,)), Server("s", "slow")
    return Plan(servers, tuple(batches), tuple(Message("s", ("a", "b"), one) for one in sums))


def test_every_random_plan_that_is_proved_runs(text):
    proofs = [proof for seed in range(40) if (proof := prove(random_plan(random.Random(seed))))]
    assert sum(any(len(step.messages) > 1 for step in p.steps("a")) for p in proofs) > 10
    expected = word_counts(text)
    for proof in proofs:
        assert dict(simulate(proof.plan, WordCount(), text)) == expected


@pytest.mark.parametrize("lost", [*combinations(["f1", "f2", "s1", "s2"], 2), ("s1",), ("f3",)])
def test_a_recovery_sends_only_what_survivors_lack(lost, records):
    recovery = design.recover(K5, lost)
    from_scratch = shuffle(recovery, nodes_of(K5, Sort(), records, rounds=4), range(4))
    nodes = nodes_of(K5, Sort(), records, rounds=4)
    shuffle(K5, nodes, [0, 2])
    assert shuffle(recovery, nodes, range(4)) <= from_scratch
    assert shuffle(recovery, nodes, range(4)) == 0
    assert b"".join(reduce(recovery, nodes)) == sorted_records(joined(records))


def test_the_bytes_sent_are_close_to_the_load(tmp_path):
    records = write_records(tmp_path / "in", [60_000])
    sent = shuffle(K5, nodes_of(K5, Sort(), records), [0])
    assert K5.load * 0.99 < sent / 6e6 < K5.load * 1.05


def test_a_flipped_bit_fails_the_digest(records):
    def flip(bundles):
        for bundle in bundles.values():
            bundle[0] ^= 1

    with pytest.raises(RunFailed, match=r"f1 decoded batch \d, function 0"):
        shuffle(K5, nodes_of(K5, Sort(), records), [0], tamper=flip)


def test_values_past_the_budget_go_to_disk(records):
    nodes = nodes_of(K5, Sort(), records, rounds=2, budget=50_000)
    shuffle(K5, nodes, range(2))
    assert all(node.store.spilled_bytes for node in nodes.values())
    assert b"".join(reduce(K5, nodes)) == sorted_records(joined(records))


SKEWS = {
    "sorted": lambda chance: sorted_records(chance.randbytes(400_000)),
    "equal": lambda chance: b"\x80" * 400_000,
    "zeros": lambda chance: b"".join(bytes(99) + chance.randbytes(1) for _ in range(4000)),
    "bits": lambda chance: bytes(chance.choices(b"\0\xff", [30, 1], k=400_000)),
    "one": lambda chance: chance.randbytes(100),
    "none": lambda chance: b"",
}


@pytest.mark.parametrize("skew", SKEWS)
def test_skewed_keys_are_sorted(skew, tmp_path, monkeypatch):
    monkeypatch.setattr("executor.jobs.sort.MERGE_RECORDS", 200)  # so that merges take steps
    data = SKEWS[skew](random.Random(1))
    (tmp_path / "in").write_bytes(data)
    assert b"".join(simulate(K5, Sort(), tmp_path, rounds=2)) == sorted_records(data)
