"""A plan's parts as HTML for a notebook: escaped, and of bounded size."""

from collections.abc import Mapping, Sequence
from html import escape

from design import describe
from design.document import html_table
from design.plan.elements import Batch, Message, Server

_ROWS = 12
_ITEMS = 8


def plan_html(
    summary: str,
    servers: Sequence[Server],
    batches: Sequence[Batch],
    messages: Sequence[Message],
    files: Sequence[range],
) -> str:
    first = servers[:_ROWS]
    some = batches[:_ROWS]
    jobs = any(batch.job for batch in batches)
    of_servers: dict[str, Sequence[object]] = {
        "server": [_listed([server.name]) for server in first],
        "role": [server.role for server in first],
        "rack": [_listed([server.rack]) for server in first if server.rack],
        "reduces": [_listed(server.reduces) for server in first],
    }
    of_batches: dict[str, Sequence[object]] = {
        "batch": range(len(some)),
        "job": [batch.job for batch in some if jobs],
        "share": [batch.share for batch in some],
        "mappers": [_listed(batch.mappers) for batch in some],
        "files": [describe.span(span) for span in files[:_ROWS]],
    }
    of_messages = {
        "sender": [_listed([message.sender]) for message in messages[:_ROWS]],
        "receivers": [_listed(message.receivers) for message in messages[:_ROWS]],
        "XOR of v(batch, function)": [_listed(m.terms, " ⊕ ") for m in messages[:_ROWS]],
    }
    return (
        f"<div><p><b>Plan</b>: {escape(summary)}</p>"
        '<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">'
        f"{_table(of_servers, len(servers))}{_table(of_batches, len(batches))}"
        f"{_table(of_messages, len(messages))}</div></div>"
    )


def _listed(items: Sequence[object], between: str = ", ") -> str:
    shown = [describe.shortened(str(item), 40) for item in items[:_ITEMS]]
    if len(items) > _ITEMS:
        shown.append("…")
    return between.join(shown)


def _table(columns: Mapping[str, Sequence[object]], total: int) -> str:
    filled = {name: cells for name, cells in columns.items() if cells}
    return html_table(list(filled), list(zip(*filled.values(), strict=True)), total)
