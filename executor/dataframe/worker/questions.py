"""How a task asks the client that made its graph to do something, and waits for the answer.

The task logs an event. The client, which subscribes to those, collects the question from the
worker and later brings the answer.
"""

import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed import Worker, get_worker, secede

from executor.dataframe.protocol import Caller
from executor.dataframe.worker import inbox
from executor.errors import RunFailed

PATIENCE = 60  # seconds in which the client must collect a question


class Unheard(RunFailed):
    """The client did not collect the question."""


@dataclass
class _Question:
    content: Any
    collected: threading.Event = field(default_factory=threading.Event)
    answer: Future[Any] = field(default_factory=Future)


_questions: dict[tuple[str, str], _Question] = {}


def ask(caller: Caller, name: str, action: str, content: Any) -> Any:
    """Leaves the worker's thread pool, since what the client does may need its only thread."""
    worker = get_worker()
    question = _questions[worker.address, name] = _Question(content)
    secede()
    try:
        worker.log_event(caller.topic, {"action": action, "session": caller.session, "name": name})
        if not question.collected.wait(PATIENCE):
            raise Unheard("the client that made this query is gone, and its shuffles need it")
        return question.answer.result()
    finally:
        del _questions[worker.address, name]


# The client and the scheduler call these.


def collect(name: str, dask_worker: Worker) -> Any:
    question = _questions[dask_worker.address, name]
    question.collected.set()
    return question.content


def answer(name: str, outcome: Any, dask_worker: Worker) -> None:
    question = _questions.get((dask_worker.address, name))
    if question and not question.answer.done():
        failed = isinstance(outcome, BaseException)
        (question.answer.set_exception if failed else question.answer.set_result)(outcome)
        question.collected.set()


def begin_run(run: str, dask_worker: Worker) -> None:
    with suppress(inbox.Closed):
        inbox.open_inbox(dask_worker, run)


def clear_run(run: str, dask_worker: Worker) -> None:
    with suppress(inbox.Closed):
        inbox.find_inbox(dask_worker, run).clear()


def end_run(run: str, dask_worker: Worker) -> None:
    inbox.close_inbox(dask_worker, run)
    answer(run, inbox.Closed(), dask_worker)
