"""Check a hand-written scheme, and then the same scheme with a misprint.

    python examples/check_scheme.py

The scheme is coded MapReduce on three servers, each of which sends one XOR of two half values.
"""

from pathlib import Path

import design
import verify


def check(title: str, plan: design.Plan) -> None:
    proof = verify.prove(plan)
    print(f"{title}: {proof.verdict}, L = {plan.load} with {len(plan.batches)} batches")
    if proof.verdict == "proved":
        for server in plan.servers:
            for step in proof.steps(server.name):
                print(f"  {server.name} gets {step.target} from messages {list(step.messages)}")
    for failure in proof.failures:
        value = f"function {failure.function} on batch {failure.batch}"
        print(f"  {failure.server}, {value}: {failure.reason}")


def misprinted(plan: design.Plan) -> design.Plan:
    """The last message repeats the first half of a value, where it should have the second."""
    *others, last = plan.messages
    terms = (design.Term(batch=2, function=0, part=0, parts=2), *last.terms[1:])
    wrong = design.Message(last.sender, last.receivers, terms)
    return design.Plan(plan.servers, plan.batches, (*others, wrong))


if __name__ == "__main__":
    scheme = design.load(Path(__file__).with_name("three_servers.plan.json"))
    check("As written", scheme)
    check("With a misprint", misprinted(scheme))
