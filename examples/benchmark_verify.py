"""Time `python -m verify` against one plain z3 query a receiver, on the same plan files.

    python examples/benchmark_verify.py [CASE ...] [--runs 3] [--limit 120]

Both run as whole processes, on files with no `scheme` field. Needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

# The peer runs from this file too, so `design` is imported only where a plan is built.
if TYPE_CHECKING:
    from design import Message, Plan

Measure = tuple[str | None, float, float]


def scheme(K: int, lam: str, r_star: int, N: int | None = None) -> Plan:
    import design

    plan = design.build(K, lam, r_star=r_star, N=N)
    return design.Plan(plan.servers, plan.batches, plan.messages)


def with_messages(plan: Plan, messages: Sequence[Message]) -> Plan:
    return type(plan)(plan.servers, plan.batches, tuple(messages))


def one_missing(plan: Plan) -> Plan:
    return with_messages(plan, plan.messages[:-1])


def combined(plan: Plan) -> Plan:
    """XOR each odd message with the one before, so that receivers must combine the two."""
    messages = list(plan.messages)
    for n in range(1, len(messages), 2):
        first, second = messages[n - 1 : n + 1]
        messages[n] = type(first)(first.sender, first.receivers, first.terms + second.terms)
    return with_messages(plan, messages)


def one_receiver(size: int, rows: Sequence[Sequence[int]]) -> Plan:
    from design import Batch, Message, Plan, Server, Term

    return Plan(
        (Server("r", "fast", (0,)), Server("s", "slow")),
        (Batch(Fraction(1, size), ("s",)),) * size,
        tuple(Message("s", ("r",), tuple(Term(b, 0) for b in row)) for row in rows),
    )


def chain(size: int) -> Plan:
    return one_receiver(size, [(0,), *((b, b + 1) for b in range(size - 1))])


def dense(size: int) -> Plan:
    rng = random.Random(0)
    return one_receiver(size, [rng.sample(range(size), size // 2 | 1) for _ in range(size + 20)])


CASES: dict[str, Callable[[], Plan]] = {
    "tiny": lambda: scheme(5, "3/5", 2),
    "medium": lambda: scheme(16, "3/4", 4),
    "large": lambda: scheme(24, "2/3", 5),
    "tenfold": lambda: scheme(24, "2/3", 5, N=160),
    "wrong": lambda: one_missing(scheme(24, "2/3", 5)),
    "combined": lambda: combined(scheme(16, "3/4", 4, N=24)),
    "chain": lambda: chain(10_000),
    "dense": lambda: dense(300),
}


def write(case: str, path: str) -> None:
    import design

    plan = CASES[case]()
    design.save(plan, path)
    print(len(plan.messages))


def plain_query(plan: dict[str, Any], server: dict[str, Any]) -> str:
    """Can two inputs differ in a needed value, but in nothing that the server maps or receives?

    A variable is the difference between the inputs. Two copies of each value are far slower.
    """
    mapped = {b for b, batch in enumerate(plan["batches"]) if server["name"] in batch["mappers"]}
    unmapped = [b for b in range(len(plan["batches"])) if b not in mapped]
    needed = [(b, f) for b in unmapped for f in server["reduces"]]
    rows = [
        [(term["batch"], term["function"]) for term in message["terms"]]
        for message in plan["messages"]
        if server["name"] in message["receivers"]
    ]
    names = {(b, f): f"d_{b}_{f}" for row in [needed, *rows] for b, f in row}
    lines = [f"(declare-const {name} Bool)" for name in names.values()]
    lines += (f"(assert (not {name}))" for (b, _), name in names.items() if b in mapped)
    lines += (f"(assert (not (xor false {' '.join(names[v] for v in row)})))" for row in rows)
    return "\n".join([*lines, f"(assert (or false {' '.join(names[v] for v in needed)}))"])


def plain_z3(path: str) -> None:
    """The peer. It does less than we do: no validation, senders, loads, steps or reasons."""
    import z3

    plan = json.loads(Path(path).read_text())
    answers = set()
    for server in plan["servers"]:
        if server["reduces"]:
            solver = z3.Solver()
            solver.from_string(plain_query(plan, server))
            answers.add(str(solver.check()))
    verdict = "refuted" if "sat" in answers else "proved" if answers == {"unsat"} else "unknown"
    print(json.dumps({"verdict": verdict}))


def measure(arguments: list[str], limit: float) -> Measure:
    """The verdict, seconds and peak MB of one process. Past the limit, the verdict is None."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        timer = threading.Timer(limit, process.kill)
        timer.daemon = True
        timer.start()
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        timer.cancel()
    seconds = time.perf_counter() - started
    if os.WIFSIGNALED(status) and seconds < limit:
        sys.exit(f"{' '.join(arguments)} died of signal {os.WTERMSIG(status)}")
    verdict = None if os.WIFSIGNALED(status) else json.loads(output)["verdict"]
    return verdict, seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def median(arguments: list[str], runs: int, limit: float) -> Measure:
    """The median of the runs. One that takes over ten seconds is not repeated."""
    results = [measure(arguments, limit)]
    while len(results) < runs and results[0][1] < 10:
        results.append(measure(arguments, limit))
    verdicts, seconds, peaks = zip(*results, strict=True)
    return verdicts[0], statistics.median(seconds), max(peaks)


def compare(case: str, folder: Path, runs: int, limit: float) -> str:
    path = str(folder / f"{case}.json")
    # A child's peak memory starts at its parent's, so this process never holds a plan.
    messages = int(subprocess.check_output([sys.executable, __file__, "--write", case, path]))
    command = ["-m", "verify", "--plan", path, "--json"]
    verdict, ours, memory = median(command, runs, limit)
    # A large plan's whole views are left out anyway.
    reduced = median([*command, "--no-whole"], runs, limit)[1] if messages < 50_000 else ours
    answer, theirs, their_memory = median([__file__, "--plain", path], runs, limit)
    if verdict is None or answer not in (verdict, None):
        sys.exit(f"{case}: verify says {verdict}, and plain z3 says {answer}")
    over = "> " if answer is None else ""
    return (
        f"| {case} | {messages:,} | {verdict} | {ours:.2f} s | {reduced:.2f} s | {memory:,.0f} MB "
        f"| {over}{theirs:.2f} s | {over}{their_memory:,.0f} MB | {over}{theirs / ours:.1f}× |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of")
    parser.add_argument("--limit", type=float, default=120, help="seconds to allow a process")
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--plain", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if options.write:
        write(*options.write)
    elif options.plain:
        plain_z3(options.plain)
    else:
        print("| Case | Messages | Verdict | verify | `--no-whole` | Memory ", end="")
        print("| Plain z3 | Memory | Speed-up |\n" + "|---" * 9 + "|")
        with tempfile.TemporaryDirectory() as folder:
            for case in options.cases or CASES:
                print(compare(case, Path(folder), options.runs, options.limit), flush=True)


if __name__ == "__main__":
    main()
