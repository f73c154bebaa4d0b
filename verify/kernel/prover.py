"""The verdict: `proved` if every server's knowledge suffices, `refuted` on a confirmed failure."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from design.errors import InputError
from design.plan import Plan
from design.plan.planfile import private_copy
from design.plan.validate import validate
from verify.kernel import views
from verify.kernel.derivation import Derivation
from verify.kernel.evidence import Add, Failure, Send, Step, Verdict, Waste
from verify.kernel.index import Index
from verify.kernel.knowledge import Knowledge
from verify.kernel.replay import Replay
from verify.kernel.sandbox import DecodingSearch, Sandbox
from verify.kernel.shapes import Checker
from verify.kernel.solver import Solver, Undecided, require

WHOLE_TERMS = 100_000
WHOLE_SECONDS = 1.5
"""Unless asked to, z3 is not given whole views of more terms, or for longer."""


@dataclass(frozen=True, eq=False, repr=False)
class Judgement:
    """The verdict on a plan, with its evidence.

    `undecided` says what the prover left open, and `whole` whether z3 confirmed the verdict on
    each server's whole view.
    """

    plan: Plan
    verdict: Verdict
    failures: Sequence[Failure]
    waste: Sequence[Waste]
    shapes: int
    undecided: str | None
    whole: bool
    _derivations: dict[str, Derivation] = field(kw_only=True)

    def steps(self, server: str) -> Sequence[Step]:
        """For each piece that the server needs, one XOR of messages and of terms that it mapped."""
        if self.plan.sums:
            raise InputError("XORs alone do not decode a plan with sums: use `program`")
        return self._derivation(server).steps()

    def program(self, server: str) -> Sequence[Step | Add | Send]:
        """How the server gets all that it reduces and forwards, each thing after what it uses."""
        return self._derivation(server).program()

    def _derivation(self, server: str) -> Derivation:
        if self.verdict != "proved":
            raise InputError(f"only a proved plan has decoding steps; this one is {self.verdict}")
        if server not in self._derivations:
            raise InputError(f"the plan has no server named {server!r}")
        return self._derivations[server]

    def __bool__(self) -> bool:
        return self.verdict == "proved"

    def __repr__(self) -> str:
        return (
            f"<Proof: {self.verdict}, L = {self.plan.load} with {len(self.plan.batches)} batches, "
            f"{len(self.failures)} failures>"
        )


class Prover:
    """Judges plans, which share the time limits and the shapes settled so far."""

    def __init__(self, search: DecodingSearch, timeout: float | None, whole: bool | None) -> None:
        self._search = search
        self._whole = whole
        self._solver = Solver(timeout)
        self._checker = Checker(self._solver)
        self._spare_seconds = WHOLE_SECONDS

    def judge(self, plan: Plan) -> Judgement:
        validate(plan)
        index = Index(private_copy(plan))
        servers: dict[str, Knowledge] = {}
        failures: list[Failure] = []
        undecided = None
        whole = False
        try:
            for finding in self._findings(index, servers):
                if isinstance(finding, Failure):
                    failures.append(finding)
                else:
                    undecided = undecided or finding
            whole = not undecided and self._check_whole_views(index, servers)
        except Undecided as error:
            undecided = str(error)
        verdict: Verdict = "proved"
        if failures:
            verdict = "refuted"
        elif undecided:
            verdict = "unknown"
        # Who needs a message is not known until the plan works.
        waste = tuple(_waste(index, servers)) if verdict == "proved" else ()
        failures.sort(key=lambda failure: failure.message is None)
        shapes = len(self._checker.settled)
        return Judgement(
            plan,
            verdict,
            tuple(failures),
            waste,
            shapes,
            undecided,
            whole,
            _derivations=_derivations_of(servers),
        )

    def _findings(self, index: Index, servers: dict[str, Knowledge]) -> Iterator[Failure | str]:
        """At least one for each server whose knowledge does not come to suffice."""
        replay = Replay(index)
        sandbox = None
        for width in index.widths:
            self._checker.settle_cancelling(width)
        for server in index.plan.servers:
            self._solver.check_time()
            known = servers[server.name] = Knowledge(index, server)
            if known.can_send() and known.can_reduce():
                continue
            sandbox = sandbox or Sandbox(self._search, index, self._solver)
            yield from self._searched(known, sandbox, replay)

    def _searched(
        self, known: Knowledge, sandbox: Sandbox, replay: Replay
    ) -> Iterator[Failure | str]:
        """Check each failure that the search proposes for one server, and then its inferences."""
        explained = False
        for finding in sandbox.findings(known.server):
            self._solver.check_time()
            require(finding, "the search gave no reason")
            if isinstance(finding, Failure):
                replay.confirm(finding)
            explained = True
            yield finding
        known.make(sandbox.inferences(), self._checker)
        suffices = known.can_send() and known.can_reduce()
        require(suffices or explained, "the search stopped early")

    def _check_whole_views(self, index: Index, servers: dict[str, Knowledge]) -> bool:
        """Whether z3 answered for every view. It can only take a verdict away."""
        wanted = self._is_quick(index) if self._whole is None else self._whole
        if not wanted:
            return False
        deadline = time.monotonic() + self._spare_seconds
        for name, duty, script in _queries(index, _derivations_of(servers)):
            try:
                solver = self._solver if self._whole else self._solver.within(self._spare_seconds)
                able = not solver.satisfiable(script)
            except Undecided as error:
                if self._whole:
                    raise Undecided(f"z3 did not settle the whole views: {error}") from None
                return False
            finally:
                self._spare_seconds = deadline - time.monotonic()
            ours = servers[name].can_send() if duty == "sender" else servers[name].can_reduce()
            require(able == ours, f"z3 disagrees on the whole view of {name}")
        return True

    def _is_quick(self, index: Index) -> bool:
        return self._spare_seconds > 0 and views.size(index, WHOLE_TERMS) <= WHOLE_TERMS


def whole_views(proof: Judgement) -> Iterator[views.Query]:
    """Each server's whole view, for any SMT solver."""
    return _queries(Index(private_copy(proof.plan)), proof._derivations)


def _derivations_of(servers: dict[str, Knowledge]) -> dict[str, Derivation]:
    return {name: server.derivation for name, server in servers.items()}


def _queries(index: Index, derivations: dict[str, Derivation]) -> Iterator[views.Query]:
    adds = {}
    for name, derivation in derivations.items():
        adds[name] = [applied for applied in derivation.log if isinstance(applied, Add)]
    return views.queries(index, adds)


def _waste(index: Index, servers: dict[str, Knowledge]) -> Iterator[Waste]:
    """The deliveries that no program reads. All of them can be dropped together."""
    unused = defaultdict(list)
    deliveries = sum([len(message.receivers) for message in index.plan.messages])
    # Each one-shot term has a delivery of its own.
    if sum(len(known.one_shot) for known in servers.values()) < deliveries:
        for name, known in servers.items():
            for number in set(index.inboxes[name]) - known.derivation.used():
                unused[number].append(name)
    for number, message in enumerate(index.plan.messages):
        if number in unused or not message.receivers:
            names = tuple(unused[number])
            yield Waste(number, names, len(names) == len(message.receivers))
