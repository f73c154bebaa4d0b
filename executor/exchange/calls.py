"""A call to a worker: a request, and its reply, over Dask's own connections."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from distributed import Scheduler, Worker
from distributed.core import send_recv
from distributed.protocol.serialize import Serialized, deserialize, serialize

from executor.errors import EXPECTED, ServerLost
from executor.exchange.protocol import Reply, Request

T = TypeVar("T")


class Ask(Protocol):
    """Has another worker answer a request."""

    async def __call__(self, server: str, request: Request[Reply], /) -> Reply: ...


def listen(
    worker: Worker, name: str, answer: Callable[[Request[object]], Awaitable[object]]
) -> None:
    """Answer the calls to `name`, until it is taken out of `worker.handlers`."""

    async def handler(request: Serialized | tuple[object]) -> object:
        try:
            reply = await answer(cast(Request[object], _unwrapped(request)))
        except EXPECTED as error:
            reply = as_reply(error)
        return reply if isinstance(reply, int | None) else _wrapped(reply)

    worker.handlers[name] = handler


def as_reply(error: Exception) -> Exception:
    """An error to return. If it were raised, Dask would log it with all the request's data."""
    error.__context__ = error.__cause__ = None  # they may not pickle
    return error.with_traceback(None)


@dataclass(frozen=True)
class Peers:
    """The workers that listen to `name`, as one of them or the scheduler calls them."""

    worker: Worker | Scheduler
    name: str
    #: The caller, and the address of each server. One with no entry is known by its address.
    server: str
    addresses: Mapping[str, str]

    async def ask(self, server: str, request: Request[Reply]) -> Reply:
        """Raises what the server raised, or ServerLost if it does not answer."""
        try:
            reply = await self._call(self.addresses.get(server, server), request)
        except Exception as error:
            raise ServerLost(server, f"did not answer {self.server}: {error}") from None
        if isinstance(reply, ServerLost):
            raise ServerLost(reply.server or server, reply.reason)
        if isinstance(reply, Exception):
            raise reply
        return cast(Reply, reply)

    async def _call(self, address: str, request: Request[object]) -> object:
        """Like `worker.rpc`, but it does not size each message, which is slower than sending."""
        comm = await self.worker.rpc.connect(address)
        usual = comm.allow_offload
        comm.allow_offload = False
        try:
            reply = await send_recv(comm, op=self.name, request=_wrapped(request))
        finally:
            comm.allow_offload = usual
            self.worker.rpc.reuse(address, comm)
        return reply if isinstance(reply, int | None) else _unwrapped(reply)


def wait(worker: Worker, work: Coroutine[object, None, T]) -> T:
    """Run a coroutine on the worker's event loop, from a task's thread."""
    loop: Any = worker.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop).result()


def _wrapped(content: object) -> Serialized:
    """Pickled whole, with its arrays out of band, and so not searched by Dask's own serializer."""
    return Serialized(*serialize((content,), serializers=["pickle"], iterate_collection=False))


def _unwrapped(wrapped: Serialized | tuple[object]) -> object:
    if isinstance(wrapped, Serialized):  # workers in one process pass it on as it is
        return deserialize(wrapped.header, wrapped.frames)[0]
    return wrapped[0]
