"""Await several things, and leave none of them running."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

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


async def in_thread(function: Callable[..., T], *args: Any) -> T:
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


async def _stop(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel until they end: code that we await may swallow one cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=0.5)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # marks it as seen, or asyncio would log it
