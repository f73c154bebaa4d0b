"""Answer the tasks of the queries that this process has made: run their jobs, and report."""

import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from dask.typing import Key
from distributed import Client

from executor.dataframe import hook, scheduler
from executor.dataframe.client import reports
from executor.dataframe.client.choice import Chooser
from executor.dataframe.client.running import Shuffle
from executor.dataframe.protocol import Caller, Layout
from executor.dataframe.worker import inbox, questions
from executor.errors import RunFailed
from executor.files.client.report import Report
from executor.notices import log


@dataclass
class Session:
    """One call of `coded` or `shuffle`. It outlasts the call, as Dask may compute again."""

    chooser: Chooser
    on_report: Callable[[Report], object] | None
    caller: Caller = field(init=False)

    def __post_init__(self) -> None:
        self.caller = _listener(self.chooser.client).add(self)

    def report(self, report: Report) -> None:
        if self.on_report:
            self.on_report(report)


class _Listener:
    """Each question gets a thread, since the user's own is waiting for the query."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._topic = f"coded-{client.id}"
        self._sessions: dict[str, Session] = {}
        self._cancels: dict[str, threading.Event] = {}
        # A job plans for all of the network, and for a fixed share of each worker's memory.
        self._one_job = threading.Lock()
        client.subscribe_topic(self._topic, self._hear)

    def add(self, session: Session) -> Caller:
        name = secrets.token_hex(16)
        self._sessions[name] = session
        return Caller(self._topic, name)

    def _hear(self, event: tuple[float, dict[str, str]]) -> None:
        _, message = event
        if message["action"] != "cancel":
            threading.Thread(target=self._serve, kwargs=message, daemon=True).start()
        elif cancel := self._cancels.get(message["name"]):
            cancel.set()

    def _serve(self, action: str, session: str, name: str, worker: str) -> None:
        def on_worker(function: Callable[..., Any], *args: Any) -> Any:
            return self._client.run(function, name, *args, workers=[worker])[worker]

        outcome: Any = None
        try:
            own, content = self._sessions[session], on_worker(questions.collect)
            if action == "start":
                outcome = self._start(own, name, worker, *content)
            elif action == "transferred":
                own.report(reports.transferred(*content))
            else:
                own.report(self._left_to_dask(*content))
        except Exception as error:
            outcome = _portable(error)
        try:
            on_worker(questions.answer, outcome)
        except Exception as error:  # the task's worker or the cluster is gone, and the task with it
            log.debug("no task took the answer for %s: %r", name, error)

    def _start(self, session: Session, run: str, worker: str, key: Key, order: bytes) -> Layout:
        client, cancel = self._client, threading.Event()
        self._cancels[run] = cancel
        try:
            client.register_plugin(scheduler.RunPlugin(run, session.caller, client.id, key, worker))
            with self._one_job:
                if cancel.is_set():
                    raise inbox.Closed
                shuffle = Shuffle(session.chooser, cloudpickle.loads(order), run, worker, cancel)
                layout, report = shuffle.run()
        except Exception:
            if cancel.is_set():
                raise inbox.Closed from None
            raise
        finally:
            del self._cancels[run]
        if report:
            session.report(report)
        if not client.run_on_scheduler(scheduler.pin, layout):
            raise inbox.Closed
        return layout

    def _left_to_dask(self, method: str, why: str, barriers: list[str]) -> Report:
        received = self._client.run(hook.p2p_bytes, barriers, on_error="ignore") if barriers else {}
        return reports.left_to_dask(method, why, sum(received.values()))


def _portable(error: Exception) -> Exception:
    """The error travels to the task that asked, and from there to the user."""
    with suppress(Exception):
        cloudpickle.loads(cloudpickle.dumps(error))
        return error
    return RunFailed(f"{type(error).__name__}: {error}")


_listeners: weakref.WeakValueDictionary[str, _Listener] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def _listener(client: Client) -> _Listener:
    """A client holds its listener, through the subscription."""
    with _lock:
        listener = _listeners[client.id] = _listeners.get(client.id) or _Listener(client)
        return listener
