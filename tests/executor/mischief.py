"""Make the workers of a closed test network send bad datagrams beside their own."""

import random
from pathlib import Path

from executor.transports.multicast import udp

HONEST_SEND = udp.Sender.send


def restore():
    udp.Sender.send = HONEST_SEND
    udp.BATCHED = udp.LINUX


def garble():
    """Repeats, disorder, strays and corruption."""
    chance = random.Random(0)

    def send(self, datagrams, group):
        pieces = [bytes(datagrams[at : at + 1472]) for at in range(0, len(datagrams), 1472)]
        victim = bytearray(chance.choice(pieces))
        victim[chance.randrange(len(victim))] ^= 0x40
        pieces += [chance.choice(pieces), chance.randbytes(chance.randrange(1, 1472)), victim]
        chance.shuffle(pieces)
        return sum(HONEST_SEND(self, memoryview(piece), group) for piece in pieces)

    udp.Sender.send = send


def portable():
    """As on a system without Linux's batching."""
    udp.BATCHED = False


def record():
    """Keep what goes on the wire, in the worker's folder."""

    def send(self, datagrams, group):
        with Path("wire").open("ab") as file:
            file.write(datagrams)
        return HONEST_SEND(self, datagrams, group)

    udp.Sender.send = send


def dask_setup(worker):
    """As a preload script: record from the start."""
    record()
