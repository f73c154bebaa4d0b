"""Prove or refute any coded shuffle plan, however it was made."""

from verify.proof import Failure, Proof, Step
from verify.prover import prove

__all__ = ["Failure", "Proof", "Step", "prove"]
