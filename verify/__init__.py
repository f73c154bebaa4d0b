"""Prove or refute any coded shuffle plan, however it was made."""

from verify.kernel.evidence import Add, Failure, Send, Step
from verify.proof import Proof, prove

__all__ = ["Add", "Failure", "Proof", "Send", "Step", "prove"]
