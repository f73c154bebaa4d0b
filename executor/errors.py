"""Why a run stops."""

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from design import InputError


class RunFailed(RuntimeError):
    """The job could not finish. Commands exit with status 1."""


class NotProved(RunFailed):
    """The plan was not run, because its verdict is `refuted` or `unknown`."""

    def __init__(self, message: str, verdict: str = "refuted") -> None:
        super().__init__(message)
        self.verdict = verdict


class ReplicasDisagree(RunFailed):
    """Two mappers of a batch differ. XOR decoding would be silently wrong."""

    def __init__(
        self, batch: int, servers: Sequence[str], same_input: bool, only_order: bool = False
    ) -> None:
        super().__init__(batch, servers, same_input)
        #: Whether they gave the same values in another order, so that either replica is right.
        self.only_order = only_order

    def __str__(self) -> str:
        batch, servers, same_input = self.args
        cause = (
            "the same input gave different values, so the mapper is not deterministic"
            if same_input
            else "their copies of its input differ"
        )
        return f"replicas of batch {batch} disagree on {' and '.join(servers)}: {cause}"


class ServerLost(Exception):
    """A server can no longer do its part. The run goes on without it if the plan allows."""

    def __init__(self, server: str, reason: str) -> None:
        super().__init__(server, reason)
        self.server = server
        self.reason = reason

    def __str__(self) -> str:
        """Only a DataFrame's shuffle shows this. A job on files words its own message."""
        return f"server {self.server} {self.reason}; run the shuffle again"


class TransportUnusable(Exception):
    """The transport does not work on this network, and unicast must take over."""


#: These reach whoever asked as a reply, and are not logged on the worker.
EXPECTED = InputError, RunFailed, ServerLost, TransportUnusable


def raise_alone(error: Exception) -> NoReturn:
    """Raise it with no `__context__`, which `from None` only hides and Dask would pickle."""
    try:
        raise error from None
    finally:
        error.__context__ = None


@contextmanager
def users_code(failure: str, place: object) -> Iterator[None]:
    """Turn the job's exception into text, since the client may be unable to unpickle it."""
    try:
        yield
    except (InputError, ServerLost):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError):
            error.add_note("Install it on the workers or, if it is yours, import it at the top.")
        report = traceback.TracebackException.from_exception(error)
        ours = os.path.dirname(__file__) + os.sep
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        raise_alone(RunFailed(f"{failure} {place}\n{''.join(report.format()).rstrip()}"))
