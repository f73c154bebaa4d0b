"""Why a run stops."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from design import InputError


class RunFailed(RuntimeError):
    """The job could not finish. Commands exit with status 1."""


class NotProved(RunFailed):
    """The plan was not run, because its verdict is `refuted` or `unknown`."""

    def __init__(self, message: str, verdict: str = "refuted") -> None:
        super().__init__(message)
        self.verdict = verdict


class DigestMismatch(RunFailed):
    """A decoded value is not the one that its sender mapped."""


class ServerLost(Exception):
    """A server can no longer do its part. The run goes on without it if the plan allows."""

    def __init__(self, server: str, reason: str) -> None:
        super().__init__(server, reason)
        self.server = server
        self.reason = reason

    def __str__(self) -> str:
        """Users meet this only in a shuffled frame that has lost a partition since."""
        return f"server {self.server} {self.reason}; run the shuffle again"


class TransportUnusable(Exception):
    """The transport does not work on this network, and unicast must take over."""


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
        raise RunFailed(f"{failure} {place}\n{''.join(report.format()).rstrip()}") from None
