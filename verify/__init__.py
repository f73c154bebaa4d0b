"""Prove or refute any coded shuffle plan, however it was made."""

from verify.evidence import Failure, Step
from verify.proof import Proof
from verify.prover import prove

__all__ = ["Failure", "Proof", "Step", "prove"]
