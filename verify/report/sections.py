"""A proof as people read it. Long lists are cut at `most` rows."""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import groupby, islice

from design import describe
from design.exact import readable
from design.plan import Plan
from design.wholefiles import batch_files
from verify.kernel.evidence import Failure, Judgement, Verdict, Waste
from verify.report import figures
from verify.report.document import Cell, Math, Note, Paragraph, Table, note

SCREEN_ROWS = 12

_COLOURS = {"proved": "green", "refuted": "red", "unknown": "yellow"}
_SYMBOLS = {
    "lambda": Math("λ", r"\lambda"),
    "r_star": Math("r*", "r^*"),
    "mu1": Math("μ₁", r"\mu_1"),
    "mu2": Math("μ₂", r"\mu_2"),
    "beta": Math("β", r"\beta"),
}


def paragraphs(proof: Judgement, most: int = SCREEN_ROWS) -> Iterator[Paragraph]:
    """The plan, its load, and last of all the verdict, where a terminal leaves it in sight."""
    plan = proof.plan
    yield [_parameters(plan)]
    if max(len(plan.servers), len(plan.batches), len(plan.messages)) <= 2 * most:
        yield [_placement(plan, most)]
        yield [_messages(plan, most)] if plan.messages else []
    yield _files(plan, 2 * most)
    if plan.scheme and plan.scheme.get("name") != "recovery":
        from verify.report.formulas import for_plan

        yield for_plan(plan)
    yield [_loads(plan)]
    yield _waste(proof.waste, most)
    yield _failures(proof.failures, most)
    yield [_witness(proof.failures[0], most)] if proof.failures else []
    yield list(_conclusion(proof))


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
    found = ((_SYMBOLS.get(k, Math(k, k)), value) for k, value in figures.parameters(plan).items())
    parts: list[Cell] = []
    for symbol, value in found:
        parts += Math(f"{symbol.text} = {value}", f"{symbol.latex} = {value}"), ", "
    return Note(parts[:-1])


def _placement(plan: Plan, most: int) -> Table:
    rows: list[Sequence[Cell]] = []
    for server in plan.servers:
        mapped = [n for n, batch in enumerate(plan.batches) if server.name in batch.mappers]
        share = sum((plan.batches[n].share for n in mapped), Fraction())
        reduces = _listed(_runs(sorted(server.reduces)), most)
        rows.append((server.name, server.role, _listed(_runs(mapped), 2 * most), share, reduces))
    return Table(("Server", "Role", "Maps batches", "Share", "Reduces"), rows)


def _messages(plan: Plan, most: int) -> Table:
    rows: list[Sequence[Cell]] = []
    for number, message in enumerate(plan.messages):
        xor = _listed(map(describe.term, message.terms), most, " ⊕ ")
        rows.append((number, message.sender, _listed(message.receivers, most), xor))
    return Table(("Message", "Sender", "Receivers", "XOR of v(batch, function)"), rows)


def _files(plan: Plan, most: int) -> Paragraph:
    files = batch_files(plan) or []
    rows = (
        (str(n), describe.span(held), _listed(b.mappers, most))
        for n, (held, b) in enumerate(zip(files, plan.batches, strict=False))
    )
    return cut_table(("Batch", "Files (from 0)", "Mappers"), rows, len(files), most)


def _loads(plan: Plan) -> Table:
    loads = {
        "This plan": figures.Load(plan.load, len(plan.batches)),
        "Uncoded": figures.Load(plan.uncoded_load, len(plan.batches)),
        "Conventional": figures.conventional(plan),
        "Lower bound": figures.Load(plan.lower_bound, len(plan.batches)),
    }
    shown = {name: load for name, load in loads.items() if load}
    rows: list[Sequence[Cell]] = [
        ("Load L", *(load.L for load in shown.values())),
        ("Batches", *(readable(load.batches) for load in shown.values())),
    ]
    return Table(("", *shown), rows)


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


def _witness(failure: Failure, most: int) -> Note:
    flipped = _listed(map(describe.term, failure.witness.flipped), most)
    return note(
        f"Witness for the first failure, found by z3 and replayed: {failure.server} cannot tell "
        f"the input whose values are all 0 from the one with 1 in {flipped}."
    )


def _conclusion(proof: Judgement) -> Iterator[Note]:
    plan = proof.plan
    if proof.verdict == "unknown":
        yield verdict_line("unknown", f"Nothing is proved: {proof.undecided}.")
    elif proof.verdict == "refuted":
        rest = f" There may be more: {proof.undecided}." if proof.undecided else ""
        failures = describe.counted(len(proof.failures), "failure", "failures")
        yield verdict_line("refuted", f"{failures}.{rest}")
    else:
        if gap := plan.load - plan.lower_bound:
            yield note("The gap to the lower bound for this placement is ", gap, ".")
        else:
            yield note("The load meets the lower bound: optimal for this placement.")
        sent = describe.counted(len(plan.messages), "message", "messages")
        yield verdict_line("proved", f"With {sent}, every reducer decodes, for all contents.")
