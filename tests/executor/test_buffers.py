import numpy as np
import pytest

from executor.exchange import buffers

SIZE = 300_000


@pytest.fixture(autouse=True)
def _released():
    buffers.release()
    yield
    buffers.release()


def address(array):
    return array.__array_interface__["data"][0]


def idle():
    return sum(len(memory) for shelf in buffers._idle.values() for memory in shelf)


def test_a_buffer_is_used_again():
    first = address(buffers.empty(SIZE))
    assert idle() >= SIZE
    assert address(buffers.empty(SIZE - 1)) == first


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[10:][5:],
        lambda a: a.view("S100").reshape(-1, 10)[:, 0],
        lambda a: a.data[100:],
        lambda a: np.frombuffer(a[8:].data, np.uint64),
    ],
)
def test_any_view_keeps_a_buffer_from_being_used_again(view):
    array = buffers.empty(SIZE)
    array[:] = 7
    kept = view(array)
    del array
    buffers.empty(SIZE)[:] = 0
    assert set(np.array(kept).tobytes()) == {7}


def test_idle_memory_is_bounded_and_released():
    arrays = [buffers.empty(8 << 20) for _ in range(20)]
    late = arrays.pop()
    arrays.clear()
    assert 0 < idle() <= buffers.MOST_IDLE
    buffers.release()
    del late
    assert idle() == 0


def test_join():
    pieces = [b"ab", b"", np.arange(SIZE).view(np.uint8), memoryview(b"c")]
    assert buffers.join(pieces).tobytes() == b"".join(map(bytes, pieces))
    assert not len(buffers.join([]))
