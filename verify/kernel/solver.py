"""All calls to z3: SMT-LIB text in, a definite answer or `Undecided` out."""

import math
import threading
import time
from typing import TYPE_CHECKING

from design.errors import InputError

if TYPE_CHECKING:
    from z3 import Tactic

DEFAULT_TIMEOUT = 120.0
_LONGEST_MS = 2**32 - 1  # z3 reads this as no limit
_thread = threading.local()


class Undecided(Exception):
    """Neither proved nor refuted. The message says why."""


def require(condition: object, otherwise: str) -> None:
    """Stop if the search has proposed something false."""
    if not condition:
        raise Undecided(f"{otherwise}, which is a bug in the prover")


class Solver:
    """z3, with one deadline for all queries."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise InputError(f"the timeout must be 0 or more seconds, not {timeout}")
        self._timeout = math.inf if timeout is None else timeout
        self._deadline = time.monotonic() + self._timeout

    def check_time(self) -> float:
        """The seconds left. Long loops outside z3 call this too, so that nothing hangs."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise Undecided(f"the time limit of {self._timeout:g} s ran out")
        return left

    def within(self, seconds: float) -> "Solver":
        """A solver for work that may be given up sooner."""
        return Solver(max(0, min(seconds, self.check_time())))

    def entails(self, assumptions: str, claim: str) -> bool:
        """Whether the claim follows from the assumptions, which must be satisfiable."""
        if not self.satisfiable(assumptions):
            raise Undecided("the assumptions contradict each other, so a proof would be vacuous")
        return not self.satisfiable(f"{assumptions}\n(assert (not {claim}))")

    def satisfiable(self, script: str) -> bool:
        return self._ask(script, model=False) is not None

    def model(self, script: str) -> set[str] | None:
        """The constants that are true in some model of a script over Booleans. None if unsat."""
        return self._ask(script, model=True)

    def _ask(self, script: str, model: bool) -> set[str] | None:
        self.check_time()
        answer = self._run(script, model)
        if isinstance(answer, str):
            self.check_time()
            if "keyboard" in answer:
                raise KeyboardInterrupt
            raise Undecided(f"z3 gave up: {answer}")
        return answer

    def _run(self, script: str, model: bool) -> set[str] | str | None:
        """A model, None, or why z3 gave up.

        This raises nothing of ours: a traceback could carry z3's objects to another thread.
        """
        import z3  # Slow to import, and a process may want only this package's types.

        solver = _tactic().solver()
        solver.from_string(script)
        milliseconds = 1000 * (self._deadline - time.monotonic())
        solver.set(
            timeout=math.ceil(max(1, min(milliseconds, _LONGEST_MS))),
            # z3 swaps the process's SIGINT handler, which only the main thread may do.
            ctrl_c=threading.current_thread() is threading.main_thread(),
        )
        answer = solver.check()
        if answer == z3.unsat:
            return None
        if answer != z3.sat:
            return str(solver.reason_unknown())
        values = solver.model() if model else {}
        return {symbol.name() for symbol in values if z3.is_true(values[symbol])}


def _tactic() -> "Tactic":
    """Threads must not share a z3 context, and making one takes longer than a small proof."""
    import z3

    if not hasattr(_thread, "tactic"):
        # Substituting definitions lets z3 cancel XORs as algebra; its search is exponential there.
        _thread.tactic = z3.Then("solve-eqs", "simplify", "smt", ctx=z3.Context())
    return _thread.tactic
