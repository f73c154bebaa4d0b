"""A proof as people read it. Long lists are cut at `most` rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from design import display
from design.display import Cell, Math, Note, Paragraph, Table, note, readable
from design.plan import Plan, Term
from verify.kernel.evidence import Failure, Verdict, Waste, Witness
from verify.kernel.optimality import Assessment
from verify.kernel.prover import Judgement
from verify.report import summary

SCREEN_ROWS = 12

_COLOURS = {"proved": "green", "refuted": "red", "unknown": "yellow"}
_SYMBOLS = {
    "lambda": Math("λ", r"\lambda"),
    "r_star": Math("r*", "r^*"),
    "mu1": Math("μ₁", r"\mu_1"),
    "mu2": Math("μ₂", r"\mu_2"),
    "beta": Math("β", r"\beta"),
}


def paragraphs(
    proof: Judgement,
    assessment: Assessment | None,
    most: int = SCREEN_ROWS,
    converse: Iterable[Paragraph] = (),
) -> Iterator[Paragraph]:
    """The plan, its load, and last of all the verdict, where a terminal leaves it in sight."""
    plan = proof.plan
    yield [_parameters(plan)]
    if max(len(plan.servers), len(plan.batches), len(plan.messages)) <= 2 * most:
        yield [_placement(plan, most)]
        yield [_messages(plan, most)] if plan.messages else []
    yield _files(plan, 2 * most)
    yield _traffic(plan, most)
    if plan.scheme and plan.scheme.get("name") != "recovery":
        from verify.report.formulas import for_plan

        yield for_plan(plan)
    yield [_loads(plan, assessment), *_racks(plan), _bounds(plan)]
    yield _waste(proof.waste, most)
    yield _failures(proof.failures, most)
    if proof.failures and (witness := proof.failures[0].witness):
        yield [_witness(proof.failures[0].server, witness, most)]
    yield from converse
    yield [*_method(proof), *_standing(assessment), _conclusion(proof)]


def verdict_line(verdict: Verdict, *why: Cell) -> Note:
    return Note((f"Verdict: {verdict}. ", *why), _COLOURS[verdict])


def cut_table(
    header: Sequence[Cell], rows: Iterable[Sequence[Cell]], total: int, most: int
) -> Paragraph:
    """The first rows of a table, or nothing if it has none."""
    more = [note("… and ", total - most, " more; see --json.")] if total > most else []
    return [Table(header, list(islice(rows, most))), *more] if total else []


def _listed(items: Iterable[str], most: int, separator: str = ", ") -> str:
    first = list(islice(items, most + 1))
    return separator.join(first[:most] + ["…"] * (len(first) > most)) or "none"


def _runs(numbers: Iterable[int]) -> Iterator[str]:
    """Rising numbers, with three or more in a row written as a range."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        yield from run if len(run) < 3 else [f"{run[0]}–{run[-1]}"]


def _parameters(plan: Plan) -> Note:
    found = ((_SYMBOLS.get(k, Math(k, k)), value) for k, value in summary.parameters(plan).items())
    parts: list[Cell] = []
    for symbol, value in found:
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
        (str(n), display.span(held), _listed(b.mappers, most))
        for n, (held, b) in enumerate(zip(files, plan.batches, strict=False))
    )
    return cut_table(("Batch", "Files (from 0)", "Mappers"), rows, len(files), most)


def _loads(plan: Plan, assessment: Assessment | None) -> Table:
    bound = assessment.standing.bound.load if assessment else plan.lower_bound
    loads = {
        "This plan": summary.Load(plan.load, len(plan.batches)),
        "Uncoded": summary.Load(plan.uncoded_load, len(plan.batches)),
        "Conventional": summary.conventional(plan),
        "Lower bound": summary.Load(bound, len(plan.batches)),
    }
    shown = {name: load for name, load in loads.items() if load}
    rows: list[Sequence[Cell]] = [
        ("Load L", *(load.L for load in shown.values())),
        ("Batches", *(readable(load.batches) for load in shown.values())),
    ]
    return Table(("", *shown), rows)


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
    rows = (
        (
            f"message {w.message}",
            "nobody needs it" if w.whole else f"not needed by {_listed(w.receivers, most)}",
        )
        for w in waste
    )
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
