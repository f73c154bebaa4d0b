"""Rebuild and prove the catalogue's plans, and set each counted figure beside its formula."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from design import InputError, Plan, save
from design.catalogue import SCHEMES, Claim, Published
from design.display import Cell, Paragraph, Table, note
from design.plan.standing import Standing
from design.planner import best_shuffle
from verify.kernel.evidence import Verdict
from verify.kernel.optimality import assess
from verify.kernel.prover import Prover
from verify.report import worst_of
from verify.report.one_plan import find_bound, verdict_line


class Figure(NamedTuple):
    """What was counted from a plan, and what the formula gives."""

    claim: Claim
    counted: Fraction | None
    expected: Fraction

    @property
    def agrees(self) -> bool:
        if self.claim.at_most and self.counted is not None:
            return self.counted <= self.expected
        return self.counted == self.expected


class CatalogueEntry(NamedTuple):
    """One scheme at one size."""

    scheme: Published
    size: tuple[int | str, ...]
    plan: Plan
    verdict: Verdict
    figures: Sequence[Figure]
    #: For its own placement. None unless it is proved.
    standing: Standing | None
    #: The load of a proved plan for the same placement, if the planner has a lower one.
    beaten_by: Fraction | None

    @property
    def name(self) -> str:
        return self.scheme.plan_name(self.size)

    @property
    def agrees(self) -> bool:
        return all(figure.agrees for figure in self.figures)


@dataclass(frozen=True)
class OfCatalogue:
    """It is proved only if every plan is, and has its formulas' figures."""

    entries: Sequence[CatalogueEntry]

    @property
    def verdict(self) -> Verdict:
        if not all(entry.agrees for entry in self.entries):
            return "refuted"
        return worst_of([entry.verdict for entry in self.entries])

    def data(self) -> dict[str, object]:
        return {"verdict": self.verdict, "plans": list(map(_data, self.entries))}

    def paragraphs(self, most: int) -> Iterator[Paragraph]:
        for scheme, entries in groupby(self.entries, key=lambda entry: entry.scheme):
            yield _section(scheme, list(entries))
        failed = [e.name for e in self.entries if e.verdict != "proved" or not e.agrees]
        if failed:
            why = f"Not proved, or not as the formula says: {', '.join(failed)}."
        else:
            why = f"All {len(self.entries)} plans decode, and agree with their formulas."
        yield [verdict_line(self.verdict, why)]

    def export(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
        for entry in self.entries:
            save(entry.plan, folder / f"{entry.name}.plan.json")


def check(prover: Prover) -> OfCatalogue:
    entries = []
    for scheme in SCHEMES:
        entries += [_entry(scheme, size, prover) for size in scheme.sizes]
    return OfCatalogue(entries)


def _entry(scheme: Published, size: tuple[int | str, ...], prover: Prover) -> CatalogueEntry:
    plan = scheme.build(*size)
    figures = [Figure(claim, claim.counted(plan), claim.value(*size)) for claim in scheme.claims]
    proof = prover.judge(plan)
    # Without its own certificate, which may be about a storage.
    standing = assess(replace(plan, scheme=None), find_bound).standing if proof else None
    beaten_by = None
    if standing and standing.gap and not plan.sums:
        rival = best_shuffle(plan).plan
        if rival.load < plan.load and prover.judge(rival):
            beaten_by = rival.load
    return CatalogueEntry(scheme, size, plan, proof.verdict, figures, standing, beaten_by)


def _data(entry: CatalogueEntry) -> dict[str, object]:
    figures = [
        {
            "figure": figure.claim.figure,
            "formula": figure.claim.formula,
            "relation": _relation(figure.claim),
            "expected": str(figure.expected),
            "counted": str(figure.counted),
            "agrees": figure.agrees,
        }
        for figure in entry.figures
    ]
    standing = entry.standing.as_json() if entry.standing else {}
    return {
        "name": entry.name,
        "scheme": entry.scheme.name,
        "source": entry.scheme.source,
        "verdict": entry.verdict,
        "batches": len(entry.plan.batches),
        "messages": len(entry.plan.messages),
        "figures": figures,
        **standing,
        "L": str(entry.plan.load),
        "L_beaten_by": None if entry.beaten_by is None else str(entry.beaten_by),
    }


def _relation(claim: Claim) -> str:
    return "≤" if claim.at_most else "="


def _section(scheme: Published, entries: Sequence[CatalogueEntry]) -> Paragraph:
    header = [scheme.parameters]
    for claim in scheme.claims:
        header += f"{claim.figure} counted", "formula"
    formulas = [note(f"{c.figure} {_relation(c)} {c.formula}") for c in scheme.claims]
    table = Table(
        [*header, "messages", "verdict", "optimal for its placement"], list(map(_row, entries))
    )
    return [note(f"{scheme.name} ({scheme.source})"), *formulas, table]


def _row(entry: CatalogueEntry) -> list[Cell]:
    cells: list[Cell] = [", ".join(map(str, entry.size))]
    for figure in entry.figures:
        cells += "none" if figure.counted is None else figure.counted, figure.expected
    verdict = entry.verdict if entry.agrees else f"{entry.verdict}, but the figures differ"
    return [*cells, len(entry.plan.messages), verdict, _optimal(entry)]


def _optimal(entry: CatalogueEntry) -> str:
    if entry.standing is None:
        return ""
    if not entry.standing.gap:
        return "yes"
    least = entry.standing.bound.load
    if entry.beaten_by == least:
        return f"no: the optimum is L = {least}"
    if entry.beaten_by is not None:
        return f"no: the optimum is from {least} to {entry.beaten_by}"
    return f"open: the bound is {least}"
