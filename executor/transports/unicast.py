"""Let Dask's own transfers carry each message, once for each receiver."""

from collections.abc import Mapping

from executor.client.schedule import Servers
from executor.transports.base import Link, Transport, by_receiver
from executor.transports.pacing import FixedRate
from executor.worker.xor import Bytes


class Unicast(Transport):
    """The ticket is the data itself."""

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._pacer = FixedRate(link.rate)

    def post(self, round: int, bundles: Mapping[Servers, Bytes]) -> dict[str, list[Bytes]]:
        if self.link.rate:
            self.link.idle()
            self._pacer.wait(sum(len(data) * len(to) for to, data in bundles.items()))
        return by_receiver(bundles)

    def collect(self, sender: str, round: int, ticket: list[Bytes]) -> list[Bytes]:
        return ticket

    def close(self) -> None:
        self._pacer.close()
