"""What all pictures share: colours, the style for a paper, and how they are shown and saved."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from design.errors import InputError
from design.fileio import StrPath, replacing

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
GREY = "#666666"
ROLE_COLOUR = {"fast": BLUE, "slow": ORANGE}

#: A column is 3.33 inches wide in ACM's journals, and 3.5 in IEEE's.
COLUMN_INCHES = 3.3

_COLUMN_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
}
_FILE_STYLE: Any = {
    # TrueType, since publishers refuse matplotlib's usual Type 3 fonts.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "coded-shuffle",
}
# With no date in it, the same picture is the same bytes.
_METADATA = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
_LEAST_DPI = 150
_LEAST_PIXELS = 1000


class Picture(Figure):
    """A figure that a notebook shows without pyplot, and whose files have no Type 3 fonts."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with matplotlib.rc_context(_FILE_STYLE):
            super().savefig(*args, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=_dpi(self))
        return image.getvalue(), {"width": round(self.get_figwidth() * _dpi(self) / 2)}


@contextmanager
def column_figure(height: float = 2.4) -> Iterator[Picture]:
    """A picture as wide as a paper's column, and that many inches high. Draw it in the block.

    with column_figure() as picture:
        picture.subplots().plot(r, load)
    """
    with matplotlib.rc_context(_COLUMN_STYLE):
        yield Picture(figsize=(COLUMN_INCHES, height), layout="constrained")


def picture_format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _METADATA:
        raise InputError(f"a picture's name must end in .png, .svg or .pdf; got {path}")
    return suffix


def save_figure(figure: Figure, path: StrPath) -> None:
    """Save as PNG, SVG or PDF, by the name's ending."""
    kind = picture_format(path)
    with matplotlib.rc_context(_FILE_STYLE), replacing(path) as file:
        figure.savefig(
            file,
            format=kind,
            dpi=_dpi(figure),
            metadata=_METADATA[kind],
            bbox_inches="tight",
            pad_inches="layout",
        )


def _dpi(figure: Figure) -> int:
    return max(_LEAST_DPI, round(_LEAST_PIXELS / figure.get_figwidth()))
