"""Build coded shuffle plans."""

from design.builder import build
from design.comparison import compare
from design.errors import InputError, Unrecoverable
from design.export import placement
from design.pda import InvalidArray, from_pda
from design.plan import Batch, Message, Plan, Server, Term
from design.plan.planfile import load, save
from design.recovery import recover

__all__ = [
    "Batch",
    "InputError",
    "InvalidArray",
    "Message",
    "Plan",
    "Server",
    "Term",
    "Unrecoverable",
    "build",
    "compare",
    "from_pda",
    "load",
    "placement",
    "recover",
    "save",
]
