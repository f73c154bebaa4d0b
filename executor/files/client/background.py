"""Work that goes on beside a run's attempts."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

from executor.errors import ServerLost

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._tasks: list[asyncio.Task[Any]] = []
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._note)
        self._tasks.append(task)
        return task

    async def failure(self) -> NoReturn:
        """Raise the first error. The loss of a server concerns only those who await that work."""
        raise await self._errors.get()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _note(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, ServerLost):
            self._errors.put_nowait(error)
