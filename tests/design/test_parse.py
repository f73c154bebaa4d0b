import pytest

from design import InputError, display, parse


@pytest.mark.parametrize(
    ("text", "size"),
    [("400MB", 4e8), ("400 mb", 4e8), ("1.5GiB", 1.5 * 2**30), ("1,5 GB", 1.5e9), ("2e3B", 2000)],
)
def test_sizes(text, size):
    assert parse.size(text, "size") == size


@pytest.mark.parametrize("text", ["100mbit", "100 Mbit/s", "100Mbps", "0.1GBIT", "12.5MB/s"])
def test_rates(text):
    assert parse.rate(text, "rate") == 12.5e6


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (parse.size, "400", "such as 400MB"),
        (parse.size, "100mbit", "such as 400MB"),
        (parse.size, "1,000MB", "ambiguous"),
        (parse.size, "0GB", "above 0"),
        (parse.rate, "-1mbit", "such as 100mbit"),
        (parse.rate, "100mbps", "ambiguous"),
    ],
)
def test_a_mistake_is_named(read, text, cause):
    with pytest.raises(InputError, match=f"^--option .*{cause}"):
        read(text, "--option")


def test_readable_sizes():
    shown = [display.readable_size(n) for n in (0, 999, 999_900, 1_234_567_890, 2e15)]
    assert shown == ["0 B", "999 B", "1 MB", "1.23 GB", "2,000.0 TB"]
