"""A plan as a picture: who maps which batch, and who sends to whom.

A small plan shows each batch and message. A large one shows the same two things as densities.
"""

from collections.abc import Iterable
from fractions import Fraction
from itertools import groupby
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from numpy.typing import NDArray

from design import display
from design.export import placement
from design.pictures import GREEN, GREY, ROLE_COLOUR, Picture
from design.plan import Message, Plan, loads
from design.plan.validate import validate

if TYPE_CHECKING:
    from matplotlib.axes._secondary_axes import SecondaryAxis

# The most that is drawn one by one, and the most cells along a side of a density.
_SERVERS = 24
_COLUMNS = 56
_BINS = 200
_FORMULAS = 6
_FORMULA_WIDTH = 60
_NAMED_SERVERS = 32
_INCH = 0.42
_FAINT = "#EEEEEE"
_MARKS = {"+": "+: several", "Σ": "Σ: a sum"}


def figure(plan: Plan) -> Picture:
    """The placement beside the shuffle."""
    validate(plan)
    if _is_small(plan):
        widths = [max(len(plan.batches), 5), max(len(plan.messages), 5)]
        inch = min(1.4 * _INCH, 15 / sum(widths))
        size = (max(7.5, 1.5 + inch * sum(widths)), 2 + _INCH * len(plan.servers))
    else:
        widths = [3, 2]
        size = (13, 6.5)
    picture = Picture(figsize=size, layout="constrained")
    left, right = picture.subplots(1, 2, width_ratios=widths)
    draw_placement(plan, left)
    draw_shuffle(plan, right)
    picture.suptitle(plan.summary, fontweight="bold", wrap=True)
    picture.legend(handles=_legend(plan), loc="outside lower center", ncols=5, frameon=False)
    return picture


def draw_placement(plan: Plan, ax: Axes) -> Axes:
    """Servers against batches."""
    if _is_small(plan):
        _batches(plan, ax)
    else:
        _batch_density(plan, ax)
    _name_servers(plan, ax.yaxis, functions=_is_small(plan))
    _mark_racks(plan, ax, named=True)
    _mark_jobs(plan, ax)
    ax.set(title="Map", xlim=(-0.5, len(plan.batches) - 0.5), ylim=(len(plan.servers) - 0.5, -0.5))
    return ax


def draw_shuffle(plan: Plan, ax: Axes) -> Axes:
    """The multicasts, or for a large plan the traffic from each sender to each receiver."""
    if _is_small(plan):
        _multicasts(plan, ax)
    else:
        _traffic(plan, ax)
    _name_servers(plan, ax.yaxis)
    _mark_racks(plan, ax, named=False)
    ax.set(title="Shuffle", ylim=(len(plan.servers) - 0.5, -0.5))
    return ax


def _is_small(plan: Plan) -> bool:
    return len(plan.servers) <= _SERVERS and len(plan.batches) + len(plan.messages) <= _COLUMNS


def _legend(plan: Plan) -> list[Artist]:
    roles = dict.fromkeys(server.role for server in plan.servers)
    handles: list[Artist] = [
        Patch(color=ROLE_COLOUR[role], label=f"{role} server") for role in roles
    ]
    if _is_small(plan) and plan.messages:
        handles.append(_mark("D", GREY, "sends"))
        handles.append(_mark("o", "white", _lacks_label(plan)))
        if plan.forwarding:
            handles.append(_mark("D", "white", "forwards"))
    return handles


def _mark(marker: str, face: str, label: str) -> Line2D:
    return Line2D([], [], color=GREY, ls="", marker=marker, mfc=face, markersize=9, label=label)


def _lacks_label(plan: Plan) -> str:
    marks: set[str] = set()
    for message in plan.messages:
        marks.update(_lacks(plan, name, message) for name in message.receivers)
    meanings = [text for mark, text in _MARKS.items() if mark in marks]
    if not meanings:
        return "decodes a value of this batch"
    return f"receives, and lacks this batch ({'; '.join(meanings)})"


def _lacks(plan: Plan, name: str, message: Message) -> str:
    """The batch of the message that a server has not mapped, or one of `_MARKS`."""
    mapped = set(plan.mapped[name])
    lacked = {term.batches for term in message.terms if not mapped.issuperset(term.batches)}
    if not lacked:
        return ""
    if len(lacked) > 1:
        return "+"
    (batches,) = lacked
    if len(batches) > 1:
        return "Σ"
    return str(batches[0])


class _LabelledRun(NamedTuple):
    """Neighbouring rows or columns that have the same label."""

    label: str
    first: int
    last: int

    @property
    def middle(self) -> float:
        return (self.first + self.last) / 2


def _sections(labels: Iterable[object]) -> list[_LabelledRun]:
    sections = []
    first = 0
    for label, run in groupby(labels):
        count = len(list(run))
        sections.append(_LabelledRun(str(label), first, first + count - 1))
        first += count
    return sections


def _mark_racks(plan: Plan, ax: Axes, *, named: bool) -> None:
    racks = _sections(server.rack for server in plan.servers)
    if plan.servers[0].rack is None or len(racks) > _SERVERS:
        return
    for rack in racks[1:]:
        ax.axhline(rack.first - 0.5, color=GREY, lw=0.8, ls="--")
    if named:
        side = ax.secondary_yaxis("right")
        names = [display.shortened(rack.label, 12) for rack in racks]
        side.set_ticks([rack.middle for rack in racks], names, parse_math=False, color=GREY)
        _bare(side)


def _mark_jobs(plan: Plan, ax: Axes) -> None:
    jobs = _sections(batch.job for batch in plan.batches)
    if plan.jobs == 1 or len(jobs) > _SERVERS:
        return
    for job in jobs[1:]:
        ax.axvline(job.first - 0.5, color=GREY, lw=0.8, ls="--")
    top = ax.secondary_xaxis("top")
    middles = [job.middle for job in jobs]
    if len(jobs) <= 6:
        top.set_ticks(middles, [f"job {job.label}" for job in jobs])
    else:
        top.set_ticks(middles, [job.label for job in jobs])
        top.set_xlabel("job")
    _bare(top)


def _name_servers(plan: Plan, axis: Axis, *, functions: bool = False) -> None:
    shown = range(0, len(plan.servers), ceil(len(plan.servers) / _NAMED_SERVERS))
    labels = []
    for row in shown:
        server = plan.servers[row]
        label = display.shortened(server.name, 16)
        if functions and server.reduces:
            label += f" (reduces {display.shortened(', '.join(map(str, server.reduces)), 10)})"
        labels.append(label)
    axis.set_ticks(shown, labels, parse_math=False)


def _bare(ax: "Axes | SecondaryAxis") -> None:
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def _batches(plan: Plan, ax: Axes) -> None:
    graph = placement(plan)
    columns = range(len(plan.batches))
    for row, server in enumerate(plan.servers):
        for batch in columns:
            colour = ROLE_COLOUR[server.role] if graph.has_edge(server.name, batch) else _FAINT
            ax.add_patch(Rectangle((batch - 0.45, row - 0.43), 0.9, 0.86, color=colour, lw=0))
    labels, caption = _batch_labels(plan)
    longest = max(map(len, "\n".join(labels).split("\n")))
    room = 5 if len(plan.batches) + len(plan.messages) <= 26 else 2
    if longest > room:
        ax.set_xticks(columns, [label.replace("\n", ": ") for label in labels], rotation=90)
    else:
        ax.set_xticks(columns, labels)
    ax.set_xlabel(caption)
    _bare(ax)


def _batch_labels(plan: Plan) -> tuple[list[str], str]:
    if files := plan.files:
        labels = [f"{i}\n{display.span(held)}" for i, held in enumerate(files)]
        return labels, "batch, and its files"
    shares = [_legible(batch.share) for batch in plan.batches]
    if len({batch.share for batch in plan.batches}) > 1:
        return [f"{i}\n{share}" for i, share in enumerate(shares)], "batch, and its share"
    whole = "its job's input" if plan.jobs > 1 else "the input"
    return list(map(str, range(len(shares)))), f"batch, each {shares[0]} of {whole}"


def _legible(share: Fraction) -> str:
    return str(share) if share.denominator < 10**5 else f"{float(share):.3g}"


def _multicasts(plan: Plan, ax: Axes) -> None:
    row = {server.name: i for i, server in enumerate(plan.servers)}
    colour = {server.name: ROLE_COLOUR[server.role] for server in plan.servers}
    ax.hlines(range(len(row)), -0.5, max(len(plan.messages), 1) - 0.5, color=_FAINT, zorder=0)
    for x, message in enumerate(plan.messages):
        reach = [row[name] for name in (message.sender, *message.receivers)]
        ax.vlines(x, min(reach), max(reach), color=colour[message.sender], lw=2, zorder=1)
        forwards = plan.forwarding and _lacks(plan, message.sender, message)
        face = "white" if forwards else colour[message.sender]
        ax.plot(x, row[message.sender], "D", color=colour[message.sender], mfc=face, markersize=10)
        for name in message.receivers:
            ax.plot(x, row[name], "o", mfc="white", mec=colour[name], mew=1.5, markersize=16)
            text = _lacks(plan, name, message)
            ax.text(x, row[name], text, ha="center", va="center_baseline", fontsize=9)
    ax.set_xticks(range(len(plan.messages)))
    ax.set_xlim(-0.5, max(len(plan.messages), 1) - 0.5)
    ax.set_xlabel(_message_caption(plan.messages), multialignment="left")
    _bare(ax)


def _message_caption(messages: tuple[Message, ...]) -> str:
    if not messages:
        return "no messages"
    lines = [f"{i}:  {' ⊕ '.join(map(str, m.terms))}" for i, m in enumerate(messages)]
    if len(lines) > _FORMULAS or max(map(len, lines)) > _FORMULA_WIDTH:
        return "message"
    return "\n".join(["message, an XOR of v(batch, function)", *lines])


def _bins(n: int) -> NDArray[np.intp]:
    """The cell of a density that each of n things falls in."""
    return np.arange(n) * min(n, _BINS) // n


def _batch_density(plan: Plan, ax: Axes) -> None:
    graph = placement(plan)
    rows = _bins(len(plan.servers))
    columns = _bins(len(plan.batches))
    image = np.zeros((rows[-1] + 1, columns[-1] + 1, 4))
    for row, server in zip(rows, plan.servers, strict=True):
        image[row, :, :3] = to_rgba(ROLE_COLOUR[server.role])[:3]
        np.add.at(image[row, :, 3], columns[list(graph[server.name])], 1)
    image[..., 3] /= np.outer(np.bincount(rows), np.bincount(columns))
    # A square root keeps a server that maps little from fading out.
    image[..., 3] **= 0.5
    _show(ax, image, len(plan.batches), len(plan.servers))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    binned = len(plan.batches) > _BINS or len(plan.servers) > _BINS
    ax.set_xlabel("batch (darker: maps more of the batches there)" if binned else "batch")


def _traffic(plan: Plan, ax: Axes) -> None:
    K = len(plan.servers)
    bins = _bins(K)
    cell = {server.name: int(at) for server, at in zip(plan.servers, bins, strict=True)}
    sizes = loads.message_sizes(plan.messages, loads.value_sizes(plan.batches, plan.sums))
    traffic = [[0.0] * (bins[-1] + 1) for _ in range(bins[-1] + 1)]
    for message, (top, bottom) in zip(plan.messages, sizes, strict=True):
        size = top / (bottom * plan.jobs * plan.functions)
        for name in message.receivers:
            traffic[cell[name]][cell[message.sender]] += size
    mean = np.array(traffic) / np.outer(np.bincount(bins), np.bincount(bins))
    colours = LinearSegmentedColormap.from_list("traffic", ["white", GREEN])
    image = _show(ax, mean, K, K)
    image.set(cmap=colours, clim=(0, mean.max() or 1))
    ax.figure.colorbar(image, ax=ax, label="share of all values heard from the sender", shrink=0.8)
    _name_servers(plan, ax.xaxis)
    ax.tick_params(axis="x", rotation=90, labelsize=8)
    ax.set(xlabel=f"sender\n{_multicast_groups(plan)}", ylabel="receiver")
    if K <= _BINS // 2:
        for lines in (ax.hlines, ax.vlines):
            lines(np.arange(K - 1) + 0.5, -0.5, K - 0.5, color=_FAINT, lw=0.6)


def _multicast_groups(plan: Plan) -> str:
    sizes = {len(message.receivers) for message in plan.messages}
    if not sizes:
        return "no messages"
    groups = len({frozenset(message.receivers) for message in plan.messages})
    size = display.span(range(min(sizes), max(sizes) + 1))
    return f"{display.counted(groups, 'multicast group', 'multicast groups')} of {size}"


def _show(ax: Axes, image: NDArray[np.float64], width: int, height: int) -> AxesImage:
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    return ax.imshow(image, extent=extent, aspect="auto", interpolation="nearest")
