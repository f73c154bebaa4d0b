"""A plan as frozen data, the rules that it must keep, and its file."""

from design.plan.elements import Batch, Message, Server, Term, Value
from design.plan.model import Plan

__all__ = ["Batch", "Message", "Plan", "Server", "Term", "Value"]
