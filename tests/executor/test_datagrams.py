"""Rebuilding bundles from a hostile stream of datagrams. No socket is opened here."""

import random
from concurrent.futures import Future

import numpy as np
import pytest

from executor.transports import IDLENESS, LATENESS, Pacer
from executor.transports.multicast import AdaptivePacer
from executor.transports.multicast.datagrams import (
    HEADER,
    Inbox,
    Reassembly,
    to_datagrams,
    unpadded,
)

TAG, SIZE, KEY = 77, 200, bytes(range(32))


def datagrams_of(data):
    rows, info = to_datagrams(TAG, 0, np.frombuffer(data, np.uint8), SIZE, KEY)
    wire = bytes(unpadded(rows, info))
    return rows, info, [wire[at : at + SIZE] for at in range(0, len(wire), SIZE)]


def new_inbox(limit=1 << 20):
    return Inbox(SIZE, limit, {TAG: "s1"}.get)


@pytest.mark.parametrize("seed", range(30))
def test_repairs_undo_loss_repeats_disorder_strays_and_corruption(seed):
    chance = random.Random(seed)
    data = chance.randbytes(chance.choice([0, 1, 184, 30_000]))
    rows, info, sent = datagrams_of(data)
    arriving = [one for one in sent for _ in range(chance.choice([0, 1, 1, 1, 2]))]
    arriving += [chance.randbytes(chance.randrange(300)) for _ in range(20)]
    arriving += [HEADER.pack(TAG, chance.choice([0, 9]), n) + b"forged" for n in (0, 50, 2**31)]
    chance.shuffle(arriving)
    inbox = new_inbox()
    for datagram in arriving:
        inbox.add(datagram, len(datagram))
    bundle = Reassembly(info, SIZE, inbox.take(TAG).get(0, ()))
    bundle.fill(rows[bundle.missing])
    out = np.empty(len(data), np.uint8)
    if not bundle.decrypt_to(out, KEY):
        bundle.discard()
        bundle.fill(rows[bundle.missing])
        assert bundle.decrypt_to(out, KEY)
    assert out.tobytes() == data


def test_a_clean_stream_needs_no_repair():
    _, info, sent = datagrams_of(bytes(range(256)) * 40)
    inbox = new_inbox()
    inbox.add(b"".join(sent), SIZE)
    assert inbox.is_complete(TAG, [info])
    bundle = Reassembly(info, SIZE, inbox.take(TAG)[0])
    assert len(bundle.missing) == 0
    out = np.empty(info.length, np.uint8)
    assert not bundle.decrypt_to(out, bytes(32))
    assert bundle.decrypt_to(out, KEY)


def test_datagrams_show_nothing_of_the_data_even_if_it_is_sent_twice():
    data = b"sixteen bytes..." * 3000
    first, second = (datagrams_of(data)[2] for _ in range(2))
    headers = [HEADER.pack(TAG, 0, index) for index in range(len(first))]
    assert [datagram[: HEADER.size] for datagram in first] == headers
    payloads = b"".join(datagram[HEADER.size :] for datagram in first + second)
    blocks = {payloads[at : at + 16] for at in range(0, len(payloads), 16)}
    assert len(blocks - {data[:16]}) == 2 * 3000


def test_a_flood_is_held_only_up_to_the_limit():
    inbox = new_inbox(limit=10 * SIZE)
    for index in range(1000):
        inbox.add(HEADER.pack(TAG, index, index) + b"x", 17)
    assert inbox.held == 10 * SIZE
    inbox.take(TAG)
    inbox.add(HEADER.pack(TAG, 0, 0) + b"late", 20)
    assert inbox.held == 0


def test_a_fixed_rate_books_time_by_size(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    pacer = Pacer(1000)
    waits = [pacer.book(500) for _ in range(3)]
    assert np.diff(waits) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("arrives", "size"), [(1.0, AdaptivePacer.LARGEST), (0.7, AdaptivePacer.SMALLEST)]
)
def test_a_portion_grows_without_loss_and_backs_off_with_it(arrives, size, monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    sent = 0

    def ask(receiver):
        answer = Future()
        answer.set_result(int(sent * arrives))
        return answer

    pacer = AdaptivePacer(None, ask)
    for _ in range(2000):
        pacer.wait(30_000, ["f1"])
        sent += 30_000
    assert pacer.portion == size


@pytest.mark.parametrize(("is_backlogged", "credit"), [(False, IDLENESS), (True, LATENESS)])
def test_only_a_sender_that_was_held_up_makes_up_much_time(is_backlogged, credit):
    pacer = Pacer(1000)
    pacer.is_backlogged = is_backlogged
    assert pacer.book(1) == pytest.approx(-credit, abs=1e-6)
