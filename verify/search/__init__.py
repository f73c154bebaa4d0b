"""Look for decoders and witnesses. The kernel checks both: a fault here gives `unknown`."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from verify.kernel.evidence import Failure
from verify.kernel.index import in_order
from verify.kernel.sandbox import UncheckedKnowledge
from verify.search.decoding import Decoder
from verify.search.refutation import Refuter


def settle(known: UncheckedKnowledge) -> Iterator[Failure | str]:
    """Take one server through the messages in order, and say what it cannot send or reduce."""
    decoder = Decoder(known)
    refuter = Refuter(known, decoder)
    inbox = known.index.inboxes[known.server.name]
    for received, run in groupby(in_order(known.unmapped, inbox), itemgetter(1)):
        numbers = [number for number, _ in run]
        if received:
            decoder.hear(numbers)
            continue
        stuck = decoder.form(numbers)
        if stuck and known.plan.forwarding:
            yield from refuter.unformed(stuck)
    decoder.finish()
    if not known.plan.forwarding:
        yield from refuter.unmapped()
    if not known.can_reduce():
        yield from refuter.undecoded()
