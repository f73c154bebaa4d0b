"""What all pictures share: colours, and the formats that they are saved in."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from design.errors import InputError
from design.storage import StrPath, replacing

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, GREY = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#666666"
ROLE_COLOUR = {"fast": BLUE, "slow": ORANGE}

# With no date in it, the same picture is the same bytes.
_METADATA = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def picture_format(path: StrPath) -> str:
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in _METADATA:
        raise InputError(f"a picture's name must end in .png, .svg or .pdf; got {path}")
    return suffix


def save_figure(figure: Figure, path: StrPath) -> None:
    """Save as PNG, SVG or PDF, by the name's ending."""
    kind = picture_format(path)
    settings = matplotlib.rc_context({"svg.hashsalt": "coded-shuffle", "svg.fonttype": "none"})
    with settings, replacing(path) as file:
        figure.savefig(file, format=kind, dpi=150, metadata=_METADATA[kind], bbox_inches="tight")
