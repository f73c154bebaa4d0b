"""The report on one plan: as text, with long lists cut at `most` rows, and in full as JSON.

`formulas` is imported only where a plan names its scheme, since sympy takes longer than a proof.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice

from msgspec import to_builtins

from design import display, schemes
from design.display import Cell, Math, Note, Paragraph, Table, note, readable
from design.plan import Plan, Term
from design.plan.standing import BoundMethod
from design.scheme import SchemeInstance
from verify.kernel.evidence import Failure, Verdict, Waste, Witness
from verify.kernel.optimality import Assessment, Converse, assess
from verify.kernel.prover import Judgement
from verify.report import converse

SCREEN_ROWS = 12
#: The keys that every failure has in JSON, for one that is at no server.
NO_PLACE: dict[str, object] = dict.fromkeys(("server", "batch", "function"))

_COLOURS = {"proved": "green", "refuted": "red", "unknown": "yellow"}
_SYMBOLS = {
    "lambda": Math("λ", r"\lambda"),
    "r_star": Math("r*", "r^*"),
    "mu1": Math("μ₁", r"\mu_1"),
    "mu2": Math("μ₂", r"\mu_2"),
    "beta": Math("β", r"\beta"),
}


@dataclass(frozen=True)
class OfPlan:
    """One plan's proof and, if it is proved, what is known of how good it is."""

    proof: Judgement
    assessment: Assessment | None
    #: Whether to give the proof of the bound too.
    with_converse: bool = False

    @classmethod
    def assessed(cls, proof: Judgement, optimal: bool = False) -> "OfPlan":
        """With `optimal` the best bound is looked for. A plan that does not work gets none."""
        if not proof:
            return cls(proof, None)
        return cls(proof, assess(proof.plan, find_bound if optimal else None), optimal)

    @property
    def verdict(self) -> Verdict:
        return self.proof.verdict

    @property
    def _converse(self) -> Converse | None:
        return self.assessment.converse if self.assessment and self.with_converse else None

    def data(self) -> dict[str, object]:
        """Failures give their witness by its place in `witnesses`, since many may share one."""
        proof = self.proof
        plan = proof.plan
        witnesses = dict.fromkeys(failure.witness for failure in proof.failures if failure.witness)
        places: dict[Witness | None, int] = {witness: n for n, witness in enumerate(witnesses)}
        data = {
            "verdict": proof.verdict,
            **_figures(plan),
            **_formula(plan),
            **_optimality(self.assessment),
            "batches": len(plan.batches),
            "messages": len(plan.messages),
            "failures": [_failure(failure, places) for failure in proof.failures],
            "witnesses": to_builtins(list(places)),
            "waste": to_builtins(proof.waste),
            "undecided": proof.undecided,
            "shapes": proof.shapes,
            "whole": proof.whole,
        }
        if self._converse:
            data["converse"] = converse.as_json(plan, self._converse)
        return data

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        """The plan, its load, and last of all the verdict, where a terminal leaves it in sight."""
        proof = self.proof
        plan = proof.plan
        yield [_parameters(plan)]
        if max(len(plan.servers), len(plan.batches), len(plan.messages)) <= 2 * most:
            yield [_placement(plan, most)]
            if plan.messages:
                yield [_messages(plan, most)]
        yield _files(plan, 2 * most)
        yield _traffic(plan, most)
        if plan.scheme and plan.scheme.get("name") != "recovery":
            from verify.report import formulas

            yield formulas.for_plan(plan, parameters(plan))
        yield [_loads(plan, self.assessment), *_racks(plan), _bounds(plan)]
        yield _waste(proof.waste, most)
        yield _failures(proof.failures, most)
        if proof.failures and (witness := proof.failures[0].witness):
            yield [_witness(proof.failures[0].server, witness, most)]
        if self._converse:
            yield from converse.paragraphs(plan, self._converse, whole=most > SCREEN_ROWS)
        elif self.with_converse and plan.sums:
            yield [note("Nested cuts need independent values, so with sums they are not used.")]
        yield [*_method(proof), *_standing(self.assessment), _conclusion(proof)]


def find_bound(plan: Plan, storage: Sequence[Fraction] | None) -> tuple[object, BoundMethod]:
    """The planner proposes a certificate. A proof that needs none does not wait for its imports."""
    from design.planner.bounds import find_certificate

    return find_certificate(plan, storage)


# As text


def verdict_line(verdict: Verdict, *why: Cell) -> Note:
    return Note((f"Verdict: {verdict}. ", *why), _COLOURS[verdict])


def cut_table(
    header: Sequence[Cell], rows: Iterable[Sequence[Cell]], total: int, most: int
) -> Paragraph:
    """The first rows of a table, or nothing if it has none."""
    if not total:
        return []
    table = Table(header, list(islice(rows, most)))
    if total <= most:
        return [table]
    return [table, note("… and ", total - most, " more; see --json.")]


def _listed(items: Iterable[str], most: int, separator: str = ", ") -> str:
    first = list(islice(items, most + 1))
    if len(first) > most:
        first[most] = "…"
    return separator.join(first) or "none"


def _runs(numbers: Iterable[int]) -> Iterator[str]:
    """Rising numbers, with three or more in a row written as a range."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        if len(run) < 3:
            yield from run
        else:
            yield f"{run[0]}–{run[-1]}"


def _parameters(plan: Plan) -> Note:
    parts: list[Cell] = []
    for name, value in parameters(plan).items():
        symbol = _SYMBOLS.get(name, Math(name, name))
        parts += Math(f"{symbol.text} = {value}", f"{symbol.latex} = {value}"), ", "
    return Note(parts[:-1])


def _placement(plan: Plan, most: int) -> Table:
    rows: list[Sequence[Cell]] = []
    for server in plan.servers:
        mapped = plan.mapped[server.name]
        share = plan.stored[server.name] / plan.jobs
        reduces = _listed(_runs(sorted(server.reduces)), most)
        rows.append((server.name, server.role, _listed(_runs(mapped), 2 * most), share, reduces))
    return Table(("Server", "Role", "Maps batches", "Share", "Reduces"), rows)


def _messages(plan: Plan, most: int) -> Table:
    rows: list[Sequence[Cell]] = []
    for number, message in enumerate(plan.messages):
        xor = _listed(map(str, message.terms), most, " ⊕ ")
        rows.append((number, message.sender, _listed(message.receivers, most), xor))
    return Table(("Message", "Sender", "Receivers", "XOR of v(batch, function)"), rows)


def _files(plan: Plan, most: int) -> Paragraph:
    files = plan.files or []
    rows = (
        (str(number), display.span(held), _listed(plan.batches[number].mappers, most))
        for number, held in enumerate(files)
    )
    return cut_table(("Batch", "Files (from 0)", "Mappers"), rows, len(files), most)


def _loads(plan: Plan, assessment: Assessment | None) -> Table:
    batches = readable(len(plan.batches))
    columns: list[tuple[Cell, Cell, Cell]] = [
        ("", "Load L", "Batches"),
        ("This plan", plan.load, batches),
        ("Uncoded", plan.uncoded_load, batches),
    ]
    if usual := conventional(plan):
        columns.append(("Conventional", usual.load, readable(usual.size.batches)))
    bound = assessment.standing.bound.load if assessment else plan.lower_bound
    columns.append(("Lower bound", bound, batches))
    header, *rows = zip(*columns, strict=True)
    return Table(header, rows)


def _traffic(plan: Plan, most: int) -> Paragraph:
    alike = defaultdict(list)
    for server in plan.servers:
        alike[plan.sent[server.name], plan.received[server.name]].append(server.name)
    rows = ((_listed(names, most), *loads) for loads, names in alike.items())
    return cut_table(("Servers", "Each sends", "Each receives"), rows, len(alike), most)


def _racks(plan: Plan) -> Iterator[Note]:
    if (across := plan.load_across_racks) is not None:
        yield note("Of L, ", across, " goes across racks and ", plan.load - across, " inside them.")


def _bounds(plan: Plan) -> Note:
    counting = plan.counting_bound
    receiving = plan.receiving_bound
    return note(
        "The counting bound is ", counting, ", and one server must receive ", receiving, "."
    )


def _method(proof: Judgement) -> Iterator[Note]:
    shapes = display.counted(proof.shapes, "shape", "shapes")
    if proof.whole:
        yield note("z3 confirmed the verdict on each server's whole view, with nothing reduced.")
    elif proof:
        yield note(
            f"z3 proved the decoding of {shapes} of message, and the kernel's own code matched "
            "the plan to that. For z3 on the whole plan, use --whole."
        )


def _waste(waste: Sequence[Waste], most: int) -> Paragraph:
    rows = []
    for unused in waste[:most]:
        why = f"not needed by {_listed(unused.receivers, most)}"
        if unused.whole:
            why = "nobody needs it"
        rows.append((f"message {unused.message}", why))
    return cut_table(("Waste", "Why"), rows, len(waste), most)


def _failures(failures: Sequence[Failure], most: int) -> Paragraph:
    rows = ((f.server, str(f.batch), str(f.function), f.reason) for f in failures)
    return cut_table(("Server", "Batch", "Function", "Failure"), rows, len(failures), most)


def _input(ones: set[Term], most: int) -> str:
    if not ones:
        return "whose values are all 0"
    return f"with 1 in {_listed(map(str, sorted(ones)), most)}"


def _witness(server: str, witness: Witness, most: int) -> Note:
    base = set(witness.base)
    first = _input(base, most)
    second = _input(base ^ set(witness.flipped), most)
    when = "" if witness.before is None else f"before message {witness.before}, "
    how = f"if the sum is {witness.sum}, " if witness.sum else ""
    return note(
        f"Witness for the first failure, replayed on the plan: {how}{when}{server} cannot tell "
        f"the input {first} from the one {second}."
    )


def _standing(assessment: Assessment | None) -> Iterator[Note]:
    if assessment is None:
        return
    standing = assessment.standing
    if assessment.certificate and assessment.certificate.verdict == "rejected":
        yield note(assessment.certificate.statement)
    yield from map(note, standing.sentences())
    if standing.gap and assessment.best_for_placement:
        yield note("With its own placement, no shuffle of any kind has a lower load.")


def _conclusion(proof: Judgement) -> Note:
    plan = proof.plan
    if proof.verdict == "unknown":
        return verdict_line("unknown", f"Nothing is proved: {proof.undecided}.")
    if proof.verdict == "refuted":
        rest = f" There may be more: {proof.undecided}." if proof.undecided else ""
        failures = display.counted(len(proof.failures), "failure", "failures")
        return verdict_line("refuted", f"{failures}.{rest}")
    sent = display.counted(len(plan.messages), "message", "messages")
    contents = "all contents and any commutative sum" if plan.sums else "all contents"
    return verdict_line("proved", f"With {sent}, every reducer decodes, for {contents}.")


# The figures that both give


def parameters(plan: Plan) -> dict[str, Fraction]:
    """K, λ, N, J (with sums), c and r; then the means r*, μ₁, μ₂ and β (with slow servers)."""
    fast = set(plan.fast)
    K = len(plan.servers)
    a = len(fast)
    r = plan.computation_load
    found = {"K": Fraction(K), "lambda": Fraction(a, K), "N": Fraction(plan.functions)}
    if plan.sums:
        found["J"] = Fraction(plan.jobs)
    found |= {"c": plan.needed_computation, "r": r}
    if not 0 < a < K:
        return found
    r_star = sum((plan.stored[name] for name in fast), Fraction()) / plan.jobs
    if all(server.name in fast for server in plan.servers if server.reduces):
        found["r_star"] = r_star
    found |= {"mu1": r_star / a, "mu2": (r - r_star) / (K - a)}
    if found["mu2"]:
        found["beta"] = found["mu1"] / found["mu2"]
    return found


def conventional(plan: Plan) -> SchemeInstance | None:
    """Conventional coded MapReduce on the same servers at the same r, if it does the same job."""
    several_reducers = any(len(names) > 1 for names in plan.reducers)
    if plan.computation_load < 1 or plan.sums or several_reducers:
        return None
    return SchemeInstance(
        schemes.named("conventional"), len(plan.servers), 0, plan.computation_load
    )


# As JSON


def without_plan(failures: list[dict[str, object]]) -> dict[str, object]:
    """A refutation that came before there was a plan. It has the usual keys, as nulls."""
    return {
        "verdict": "refuted",
        **dict.fromkeys(("L", "L_uncoded", "L_lower_bound", "r", "batches", "messages")),
        **_optimality(None),
        "failures": [NO_PLACE | failure for failure in failures],
    }


def _optimality(assessment: Assessment | None) -> dict[str, object]:
    if assessment is None:
        return dict.fromkeys(("gap", "optimal", "optimal_over"))
    data = assessment.standing.as_json()
    data["optimal_for_placement"] = assessment.best_for_placement
    if assessment.certificate:
        data["optimality"] = assessment.certificate.as_json()
    return data


def _figures(plan: Plan) -> dict[str, object]:
    exact = {
        "L": plan.load,
        "L_uncoded": plan.uncoded_load,
        "L_lower_bound": plan.lower_bound,
        "L_counting_bound": plan.counting_bound,
        "L_receiving_bound": plan.receiving_bound,
    }
    if (across := plan.load_across_racks) is not None:
        exact |= {"L_across_racks": across, "L_inside_racks": plan.load - across}
    if usual := conventional(plan):
        exact["L_conventional"] = usual.load
    data: dict[str, object] = {k: str(v) for k, v in (exact | parameters(plan)).items()}
    data |= {"K": len(plan.servers), "N": plan.functions, "J": plan.jobs}
    for key, loads in ("sent", plan.sent), ("received", plan.received):
        data[key] = {name: str(load) for name, load in loads.items()}
    if files := plan.files:
        data["files"] = [{"first": held[0], "last": held[-1]} for held in files]
    return data


def _formula(plan: Plan) -> dict[str, object]:
    if not plan.scheme:
        return {}
    from verify.report import formulas

    found = formulas.borne_out(plan, parameters(plan))
    if found is None or found.value is None:
        return {}
    closed_form = found.value if found.unreached is None else found.unreached
    return {
        "L_formula": str(found.value),
        "L_closed_form": str(closed_form),
        "reaches_formula": plan.load <= closed_form,
    }


def _failure(failure: Failure, places: dict[Witness | None, int]) -> dict[str, object]:
    fields = ("server", "batch", "function", "message", "reason")
    data = {field: getattr(failure, field) for field in fields}
    return data | {"witness": places.get(failure.witness)}
