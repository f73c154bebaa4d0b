"""The benchmark's chart."""

from collections.abc import Mapping

from matplotlib.figure import Figure

COLOURS = {"dask.dataframe": "#b5b5b5", "tuned numpy": "#7d7d7d", "asymmetric": "#0b5cad"}
OUR_OTHERS = "#8fbbe3"


def bars(times: Mapping[str, Mapping[str, float]], title: str) -> Figure:
    """A panel for each network, with a bar for each contender."""
    columns = min(len(times), 2)
    rows = -(-len(times) // columns)
    figure = Figure((4.6 * columns, 2.1 * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    longest = max(seconds for panel in times.values() for seconds in panel.values())
    for number, (name, panel) in enumerate(times.items(), 1):
        ax = figure.add_subplot(rows, columns, number)
        colours = [COLOURS.get(contender, OUR_OTHERS) for contender in panel]
        ax.bar_label(ax.barh(list(panel), list(panel.values()), color=colours), fmt=" %.1f")
        ax.set_title(name, loc="left", fontsize="medium", fontweight="bold")
        ax.set(xlim=(0, longest * 1.15), xticks=[])
        ax.invert_yaxis()
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
