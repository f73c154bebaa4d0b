"""A plan as frozen data, the rules that it must keep, and its file."""

from design.plan.model import Batch, Message, Plan, Server, Term

__all__ = ["Batch", "Message", "Plan", "Server", "Term"]
