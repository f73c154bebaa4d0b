"""The one door to z3: SMT-LIB text in, a definite answer or `Undecided` out."""

import math
import threading
import time

import z3

from design.errors import InputError

DEFAULT_TIMEOUT = 120.0
_LONGEST_MS = 2**32 - 1  # z3 reads this as no limit


class Undecided(Exception):
    """Neither proved nor refuted. The message says why."""


class Solver:
    """A z3 context of its own, so that threads share nothing, with one deadline for all queries."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise InputError(f"the timeout must be 0 or more seconds, not {timeout}")
        self._timeout = math.inf if timeout is None else timeout
        self._deadline = time.monotonic() + self._timeout
        self._context = z3.Context()
        # Substituting definitions lets z3 cancel XORs as algebra; its search is exponential there.
        self._tactic = z3.Then("solve-eqs", "simplify", "smt", ctx=self._context)

    def check_time(self) -> float:
        """The seconds left. Long loops outside z3 call this too, so that nothing hangs."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise Undecided(f"the time limit of {self._timeout:g} s ran out")
        return left

    def entails(self, assumptions: str, claim: str) -> bool:
        """Whether the claim follows from the assumptions, which must be satisfiable."""
        if not self._satisfiable(self._load(assumptions)):
            raise Undecided("the assumptions contradict each other, so a proof would be vacuous")
        return not self._satisfiable(self._load(f"{assumptions}\n(assert (not {claim}))"))

    def ones(self, script: str) -> set[str]:
        """The constants that are 1 in some model of a script over single bits; none if unsat."""
        solver = self._load(script)
        if not self._satisfiable(solver):
            return set()
        model = solver.model()
        return {symbol.name() for symbol in model.decls() if model.get_interp(symbol).as_long()}

    def _load(self, script: str) -> z3.Solver:
        self.check_time()
        solver = self._tactic.solver()
        solver.from_string(script)
        return solver

    def _satisfiable(self, solver: z3.Solver) -> bool:
        solver.set(
            timeout=math.ceil(min(1000 * self.check_time(), _LONGEST_MS)),
            # z3 swaps the process's SIGINT handler, which only the main thread may do.
            ctrl_c=threading.current_thread() is threading.main_thread(),
        )
        answer = solver.check()
        if answer == z3.unknown:
            self.check_time()
            if "keyboard" in solver.reason_unknown():
                raise KeyboardInterrupt
            raise Undecided(f"z3 gave up: {solver.reason_unknown()}")
        return bool(answer == z3.sat)
