"""Prove a plan, and check all that the proof says by other means."""

from tests.verify import plans
from verify import prove


def named(proof):
    return {(f.server, f.batch, f.function) for f in proof.failures}


def assert_steps_decode(proof, rng):
    """Run the steps on random contents of uneven lengths, as the executor would."""
    plan = proof.plan
    contents = {t: rng.getrandbits(rng.randint(40, 200)) for t in plans.all_terms(plan)}
    for server in plan.servers:
        mapped = {b for b, batch in enumerate(plan.batches) if server.name in batch.mappers}
        steps = proof.steps(server.name)
        needed = [t for t in contents if t.function in server.reduces and t.batch not in mapped]
        assert sorted(step.target for step in steps) == needed
        for step in steps:
            messages = [plan.messages[number] for number in step.messages]
            assert all(server.name in message.receivers for message in messages)
            assert all(term.batch in mapped for term in step.known)
            terms = [*step.known, *(term for message in messages for term in message.terms)]
            assert plans.xor(terms, contents) == contents[step.target]


def assert_witnesses_hold(proof):
    plan = proof.plan
    zeros = dict.fromkeys(plans.all_terms(plan), 0)
    for failure in proof.failures:
        other = zeros | dict.fromkeys(failure.witness.flipped, 1)
        first, second = (plans.sees(plan, failure.server, x) for x in (zeros, other))
        assert first[0] == second[0]
        assert first[1] == second[1] or failure.reason.startswith("sends")
        assert (failure.batch, failure.function) in {
            (term.batch, term.function) for term in failure.witness.flipped
        }


def judge(plan, rng):
    proof, expected = prove(plan), plans.expected_failures(plan)
    assert named(proof) == expected
    assert proof.verdict == ("refuted" if expected else "proved")
    assert proof.undecided is None
    if expected:
        assert_witnesses_hold(proof)
    else:
        assert_steps_decode(proof, rng)
        assert plan.load >= plan.lower_bound
    return proof
