"""A plan as HTML for a notebook: escaped, and of bounded size."""

from collections.abc import Iterable, Sequence
from html import escape

from design import describe
from design.plan.model import Plan
from design.plan.validate import validate
from design.wholefiles import batch_files

_ROWS = 12
_ITEMS = 8


def plan_html(plan: Plan) -> str:
    validate(plan)
    files = batch_files(plan)
    servers = [
        (describe.shortened(s.name, 40), s.role, _listed(s.reduces)) for s in plan.servers[:_ROWS]
    ]
    batches = [
        (i, batch.share, _listed(batch.mappers), *([describe.span(files[i])] if files else []))
        for i, batch in enumerate(plan.batches[:_ROWS])
    ]
    messages = [
        (_listed([m.sender]), _listed(m.receivers), _listed([*map(describe.term, m.terms)], " ⊕ "))
        for m in plan.messages[:_ROWS]
    ]
    tables = (
        _table(("server", "role", "reduces"), servers, len(plan.servers)),
        _table(
            ("batch", "share", "mappers", "files")[: len(batches[0])], batches, len(plan.batches)
        ),
        _table(("sender", "receivers", "XOR of v(batch, function)"), messages, len(plan.messages)),
    )
    return (
        f"<div><p><b>Plan</b>: {escape(describe.summary(plan))}</p>"
        '<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">'
        f"{''.join(tables)}</div></div>"
    )


def _listed(items: Sequence[object], between: str = ", ") -> str:
    shown = [describe.shortened(str(item), 40) for item in items[:_ITEMS]]
    return between.join(shown + ["…"] * (len(items) > _ITEMS))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], total: int) -> str:
    body = [_row("th", header), *(_row("td", row) for row in rows)]
    if total > len(rows):
        body.append(f'<tr><td colspan="{len(header)}">and {total - len(rows):,} more</td></tr>')
    # The classes keep MathJax from reading a $ in a name as mathematics.
    return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(body)}</table>'


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"
