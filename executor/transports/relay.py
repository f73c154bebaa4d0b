"""Send each message once over Dask's connections, and let its receivers pass it on.

sender --- stripe 1 ---> receiver 1 <---+
       --- stripe 2 ---> receiver 2 <---+  each passes its stripe to the others
       --- stripe 3 ---> receiver 3 <---+
"""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from executor import buffers
from executor.client.schedule import Servers
from executor.transports.base import Link, Transport, by_receiver
from executor.transports.pacing import FixedRate
from executor.worker.xor import Bytes

#: By audience, and by the receiver that had it from the sender.
Stripes = dict[tuple[Servers, str], Bytes]


class Relay(Transport):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._held: dict[tuple[str, int], Stripes] = defaultdict(dict)
        self._pacer = FixedRate(link.rate)
        # One round at a time on the sender's link, so that the first is decoded early.
        self._line = ThreadPoolExecutor(1, "coded-shuffle-send")

    def post(self, round: int, bundles: Mapping[Servers, Bytes]) -> dict[str, list[Servers]]:
        self.link.idle()
        stripes: dict[str, Stripes] = defaultdict(dict)
        for audience, data in bundles.items():
            for receiver, stripe in zip(audience, np.array_split(data, len(audience)), strict=True):
                stripes[receiver][audience, receiver] = stripe
        self._line.submit(self._hand_out, round, stripes).result()
        for call in [self.link.call(to, "pass_on", self.link.server, round) for to in stripes]:
            call.result()
        return by_receiver({audience: audience for audience in bundles})

    def _hand_out(self, round: int, stripes: Mapping[str, Stripes]) -> None:
        copies = (len(s) * len(to) for some in stripes.values() for (to, _), s in some.items())
        self._pacer.wait(sum(copies))
        for call in self._send(self.link.server, round, stripes):
            call.result()

    def _send(self, sender: str, round: int, stripes: Mapping[str, Stripes]) -> list[Future[Any]]:
        self.link.tally.add(wire=sum(len(s) for some in stripes.values() for s in some.values()))
        return [self.link.call(to, "hold", sender, round, some) for to, some in stripes.items()]

    def on_hold(self, sender: str, round: int, stripes: Stripes) -> None:
        self._held[sender, round].update(stripes)

    async def on_pass_on(self, sender: str, round: int) -> None:
        onward: dict[str, Stripes] = defaultdict(dict)
        for (audience, first), stripe in self._held[sender, round].items():
            if first == self.link.server:
                for receiver in set(audience) - {first}:
                    onward[receiver][audience, first] = stripe
        await asyncio.gather(*map(asyncio.wrap_future, self._send(sender, round, onward)))

    def collect(self, sender: str, round: int, ticket: list[Servers]) -> list[Bytes]:
        held = self._held.pop((sender, round))
        return [buffers.join([held[audience, first] for first in audience]) for audience in ticket]

    def close(self) -> None:
        self._pacer.close()
        self._line.shutdown(wait=False, cancel_futures=True)
        self._held.clear()
