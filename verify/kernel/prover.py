"""Prove a plan: reduce it to shapes, have z3 settle each once, and gather the answers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from design.plan import Plan
from design.plan.validate import validate
from verify.kernel.certificate import Certificate, certify
from verify.kernel.elimination import odd
from verify.kernel.evidence import Failure, Judgement, Step, Waste
from verify.kernel.reduction import Component, Reduction, Shape, View, scan
from verify.kernel.refutation import Refuter
from verify.kernel.solver import Solver, Undecided

Certificates = dict[Shape, Certificate]


def prove_with(plan: Plan, solver: Solver, certificates: Certificates) -> Judgement:
    """Judge a plan. Several plans may share a deadline and the shapes settled so far."""
    validate(plan)
    work = _Work(plan, certificates)
    undecided = None
    try:
        work.check_senders(solver)
        for view in work.reduction.views.values():
            work.check_receiver(view, solver)
    except Undecided as error:
        undecided = str(error)
    return Judgement(
        plan,
        "refuted" if work.failures else "unknown" if undecided else "proved",
        tuple(work.failures.values()),
        tuple(work.waste()),
        len(certificates),
        undecided,
        _steps=work.steps,
    )


class _Work:
    """One plan's proof as it grows. It keeps nothing of z3, so a `Judgement` can cross threads."""

    def __init__(self, plan: Plan, certificates: Certificates) -> None:
        self.plan = plan
        self.reduction = Reduction(plan)
        self.failures: dict[tuple[str, bool, int, int], Failure] = {}
        self._certificates = certificates
        self._direct, self._unsendable = scan(plan)
        self._widths = [len(message.terms) for message in plan.messages]
        self._refuter = Refuter(plan)
        self._unused: dict[int, list[str]] = defaultdict(list)

    def check_senders(self, solver: Solver) -> None:
        """Every message with a doubtful sender, and one of each width for all the others."""
        doubtful = set(self._unsendable)
        widths = {width: n for n, width in enumerate(self._widths) if n not in doubtful}
        for number in [*self._unsendable, *widths.values()]:
            part = self.reduction.sending(number)
            found = self._settle(part, solver)
            self._record(self._refuter.of_sender(number, part, found), sending=True)

    def check_receiver(self, view: View, solver: Solver) -> None:
        """One message of each width if all that the server needs is direct, else each component."""
        solver.check_time()
        direct, before = self._direct[view.name], len(self.failures)
        if self.reduction.covers(view, direct):
            widths = dict(zip(map(self._widths.__getitem__, direct.values()), direct, strict=True))
            parts: Iterable[Component] = (
                self.reduction.receiving(view, [direct[term]], term) for term in widths.values()
            )
            used = set(direct.values())
        else:
            parts, used = self.reduction.components(view), set()
        for part in parts:
            found = self._settle(part, solver)
            self._record(self._refuter.of_receiver(view.name, part, found), sending=False)
            used.update(part.messages[row] for row in found.used if row < len(part.messages))
        # What a failing server could do without is not known until the plan is mended.
        if len(self.failures) == before and len(used) < len(view.inbox):
            for number in set(view.inbox) - used:
                self._unused[number].append(view.name)

    def waste(self) -> Iterator[Waste]:
        """The deliveries that no step uses. All of them can be dropped together."""
        for number, message in enumerate(self.plan.messages):
            if number in self._unused or not message.receivers:
                unused = self._unused.get(number, [])
                yield Waste(number, tuple(unused), set(unused) == set(message.receivers))

    def steps(self, server: str) -> list[Step]:
        """The checked decoders in the plan's own terms. A shape that z3 never saw is a KeyError."""
        view, direct = self.reduction.views[server], self._direct[server]
        parts: Iterable[Component] = (
            (self.reduction.receiving(view, [number], term) for term, number in direct.items())
            if self.reduction.covers(view, direct)
            else self.reduction.components(view)
        )
        return [step for part in parts for step in _steps(part, self._certificates[part.shape])]

    def _settle(self, part: Component, solver: Solver) -> Certificate:
        solver.check_time()
        if part.shape not in self._certificates:
            self._certificates[part.shape] = certify(part.shape, solver)
        return self._certificates[part.shape]

    def _record(self, failures: Iterable[Failure], *, sending: bool) -> None:
        """A value that fails in several parts or messages is named once."""
        for failure in failures:
            key = failure.server, sending, failure.batch, failure.function
            self.failures.setdefault(key, failure)


def _steps(part: Component, found: Certificate) -> Iterator[Step]:
    heard = len(part.messages)
    for variable, rows in found.steps.items():
        messages = sorted(part.messages[row] for row in rows if row < heard)
        known = odd(part.terms[part.shape.rows[row][0]] for row in rows if row >= heard)
        yield Step(part.terms[variable], tuple(messages), tuple(known))
