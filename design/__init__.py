"""Build coded shuffle plans."""

from design.errors import InputError
from design.plan import Batch, Message, Plan, Server, Term

__all__ = ["Batch", "InputError", "Message", "Plan", "Server", "Term"]
