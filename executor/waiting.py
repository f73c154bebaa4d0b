"""Await several things, and leave none of them running."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


async def together(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _stop(tasks)


async def first(*awaitables: Awaitable[T]) -> T:
    """The outcome of whichever ends first, or of the earliest argument in a tie."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _stop(tasks)


async def within(seconds: float, awaitable: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`, which in Python 3.11 can swallow its caller's cancellation."""
    async with asyncio.timeout(seconds):
        return await awaitable


async def in_thread(function: Callable[..., T], *args: object) -> T:
    """Like `asyncio.to_thread`, but the process may exit before the function has returned."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def call() -> None:
        try:
            outcome.set_result(function(*args))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(outcome)


class Background:
    """Work that goes on beside the main work."""

    def __init__(self, tolerated: type[Exception]) -> None:
        self._tolerated = tolerated
        self._tasks: list[asyncio.Task[object]] = []
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, work: Coroutine[None, None, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note)
        self._tasks.append(task)
        return task

    async def failure(self) -> NoReturn:
        """Raise the first error. A tolerated one concerns only those who await that work."""
        raise await self._errors.get()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note(self, task: asyncio.Task[object]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, self._tolerated):
            self._errors.put_nowait(error)


async def _stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel until they end: code that we await may swallow one cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.5)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # marks it as seen, or asyncio would log it
