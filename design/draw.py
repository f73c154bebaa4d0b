"""A plan as a picture: who maps which batch, and who sends to whom.

A small plan shows each batch and message. A large one shows the same two things as densities.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from design import describe
from design.formats.hypergraph import placement
from design.pictures import GREEN, GREY, ROLE_COLOUR
from design.plan import Message, Plan
from design.plan.validate import validate
from design.wholefiles import batch_files

# The most that is drawn one by one, and the most cells along a side of a density.
_SERVERS, _COLUMNS, _BINS = 24, 56, 200
_FORMULAS, _TERMS = 6, 5
_INCH = 0.42


def figure(plan: Plan) -> Figure:
    """The placement beside the shuffle."""
    validate(plan)
    if _is_small(plan):
        widths = [max(len(plan.batches), 5), max(len(plan.messages), 5)]
        inch = min(1.4 * _INCH, 15 / sum(widths))
        size = (max(7.5, 1.5 + inch * sum(widths)), 2 + _INCH * len(plan.servers))
    else:
        widths, size = [3, 2], (13, 6.5)
    picture = Figure(figsize=size, layout="constrained")
    left, right = picture.subplots(1, 2, width_ratios=widths)
    draw_placement(plan, left)
    draw_shuffle(plan, right)
    picture.suptitle(describe.summary(plan), fontweight="bold")
    picture.legend(handles=_legend(plan), loc="outside lower center", ncols=4, frameon=False)
    return picture


def draw_placement(plan: Plan, ax: Axes) -> Axes:
    """Servers against batches."""
    (_batches if _is_small(plan) else _batch_density)(plan, ax)
    _name_servers(plan, ax.yaxis, functions=_is_small(plan))
    ax.set(title="Map", xlim=(-0.5, len(plan.batches) - 0.5), ylim=(len(plan.servers) - 0.5, -0.5))
    return ax


def draw_shuffle(plan: Plan, ax: Axes) -> Axes:
    """The multicasts, or for a large plan the traffic from each sender to each receiver."""
    (_multicasts if _is_small(plan) else _traffic)(plan, ax)
    _name_servers(plan, ax.yaxis)
    ax.set(title="Shuffle", ylim=(len(plan.servers) - 0.5, -0.5))
    return ax


def _is_small(plan: Plan) -> bool:
    return len(plan.servers) <= _SERVERS and len(plan.batches) + len(plan.messages) <= _COLUMNS


def _legend(plan: Plan) -> list[Any]:
    roles = dict.fromkeys(server.role for server in plan.servers)
    handles: list[Any] = [Patch(color=ROLE_COLOUR[role], label=f"{role} server") for role in roles]
    if _is_small(plan) and plan.messages:
        mark: dict[str, Any] = {"color": GREY, "linestyle": "", "markersize": 9}
        handles += [
            Line2D([], [], marker="D", label="sends", **mark),
            Line2D([], [], marker="o", mfc="white", label="decodes a value of this batch", **mark),
        ]
    return handles


def _name_servers(plan: Plan, axis: Any, *, functions: bool = False) -> None:
    shown = range(0, len(plan.servers), -(-len(plan.servers) // 32))
    labels = []
    for server in (plan.servers[row] for row in shown):
        label = describe.shortened(server.name, 16)
        if functions and server.reduces:
            label += f" (reduces {describe.shortened(', '.join(map(str, server.reduces)), 10)})"
        labels.append(label)
    axis.set_ticks(shown, labels, parse_math=False)


def _bare(ax: Axes) -> None:
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)


def _batches(plan: Plan, ax: Axes) -> None:
    graph, files = placement(plan), batch_files(plan)
    columns = range(len(plan.batches))
    for row, server in enumerate(plan.servers):
        for batch in columns:
            colour = ROLE_COLOUR[server.role] if graph.has_edge(server.name, batch) else "#EEEEEE"
            ax.add_patch(Rectangle((batch - 0.45, row - 0.43), 0.9, 0.86, color=colour, lw=0))
    if files:
        labels, caption = (
            [f"{i}\n{describe.span(files[i])}" for i in columns],
            "batch, and its files",
        )
    elif len({batch.share for batch in plan.batches}) > 1:
        labels, caption = [f"{i}\n{plan.batches[i].share}" for i in columns], "batch, and its share"
    else:
        labels, caption = (
            [str(i) for i in columns],
            f"batch, each {plan.batches[0].share} of the input",
        )
    longest = max(len(line) for label in labels for line in label.split("\n"))
    if longest > (5 if len(plan.batches) + len(plan.messages) <= 26 else 2):
        ax.set_xticks(columns, [label.replace("\n", ": ") for label in labels], rotation=90)
    else:
        ax.set_xticks(columns, labels)
    ax.set_xlabel(caption)
    _bare(ax)


def _multicasts(plan: Plan, ax: Axes) -> None:
    graph = placement(plan)
    row = {server.name: i for i, server in enumerate(plan.servers)}
    colour = {server.name: ROLE_COLOUR[server.role] for server in plan.servers}
    ax.hlines(range(len(row)), -0.5, max(len(plan.messages), 1) - 0.5, color="#EEEEEE", zorder=0)
    for x, message in enumerate(plan.messages):
        reach = [row[name] for name in (message.sender, *message.receivers)]
        ax.vlines(x, min(reach), max(reach), color=colour[message.sender], lw=2, zorder=1)
        ax.plot(x, row[message.sender], "D", color=colour[message.sender], markersize=10)
        for name in message.receivers:
            lacks = {term.batch for term in message.terms if not graph.has_edge(name, term.batch)}
            ax.plot(x, row[name], "o", mfc="white", mec=colour[name], mew=1.5, markersize=16)
            text = "+" if len(lacks) > 1 else "".join(map(str, lacks))
            ax.text(x, row[name], text, ha="center", va="center_baseline", fontsize=9)
    ax.set_xticks(range(len(plan.messages)))
    ax.set_xlim(-0.5, max(len(plan.messages), 1) - 0.5)
    ax.set_xlabel(_message_caption(plan.messages), multialignment="left")
    _bare(ax)


def _message_caption(messages: tuple[Message, ...]) -> str:
    if not messages:
        return "no messages"
    if len(messages) > _FORMULAS or any(len(message.terms) > _TERMS for message in messages):
        return "message"
    sums = (f"{i}:  {' ⊕ '.join(map(describe.term, m.terms))}" for i, m in enumerate(messages))
    return "\n".join(["message, an XOR of v(batch, function)", *sums])


def _bins(n: int) -> Any:
    """The cell of a density that each of n things falls in."""
    return np.arange(n) * min(n, _BINS) // n


def _batch_density(plan: Plan, ax: Axes) -> None:
    graph = placement(plan)
    rows, columns = _bins(len(plan.servers)), _bins(len(plan.batches))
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
    K, bins = len(plan.servers), _bins(len(plan.servers))
    cell = {server.name: int(at) for server, at in zip(plan.servers, bins, strict=True)}
    N = plan.functions
    shares = [float(batch.share) / N for batch in plan.batches]
    traffic = [[0.0] * (bins[-1] + 1) for _ in range(bins[-1] + 1)]
    for message in plan.messages:
        size = max(shares[term.batch] / term.parts for term in message.terms)
        for name in message.receivers:
            traffic[cell[name]][cell[message.sender]] += size
    mean = np.array(traffic) / np.outer(np.bincount(bins), np.bincount(bins))
    colours = LinearSegmentedColormap.from_list("traffic", ["white", GREEN])
    image = _show(ax, mean, K, K, cmap=colours, vmin=0, vmax=mean.max() or 1)
    ax.figure.colorbar(image, ax=ax, label="share of all values heard from the sender", shrink=0.8)
    _name_servers(plan, ax.xaxis)
    ax.tick_params(axis="x", rotation=90, labelsize=8)
    ax.set(xlabel=f"sender\n{_audiences(plan)}", ylabel="receiver")
    if K <= _BINS // 2:
        for lines in (ax.hlines, ax.vlines):
            lines(np.arange(K - 1) + 0.5, -0.5, K - 0.5, color="#EEEEEE", lw=0.6)


def _audiences(plan: Plan) -> str:
    sizes = {len(message.receivers) for message in plan.messages}
    if not sizes:
        return "no messages"
    groups = len({frozenset(message.receivers) for message in plan.messages})
    size = describe.span(range(min(sizes), max(sizes) + 1))
    return f"{describe.counted(groups, 'multicast group', 'multicast groups')} of {size}"


def _show(ax: Axes, image: Any, width: int, height: int, **style: Any) -> Any:
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    return ax.imshow(image, extent=extent, aspect="auto", interpolation="nearest", **style)
