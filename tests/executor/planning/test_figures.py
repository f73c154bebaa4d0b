"""Readings of eight workers on real queues, in Mbit/s, and what is made of them."""

import pytest

from executor.planning import figures

MBIT = 125_000


def read(together, stars):
    """Each worker took `together` from the next one, and each hub its own from all the others."""
    names = [f"w{n}" for n in range(len(together))]
    everyone = {(name, name): rate * MBIT for name, rate in zip(names, together, strict=True)}
    trials = {}
    for hub, rate in stars.items():
        spokes = {names[n]: own for n, own in enumerate(together) if n != hub}
        scale = rate * MBIT / sum(spokes.values())
        trials[names[hub]] = {(name, names[hub]): own * scale for name, own in spokes.items()}
    found = figures.links(sorted(names, key=lambda name: everyone[name, name]), everyone, trials)
    return found.shared, [found.rates[name] / MBIT for name in names]


@pytest.mark.parametrize(
    ("together", "stars", "expected"),
    [
        ([18, 11, 29, 9, 12, 8, 9, 7], {2: 96, 7: 95}, (True, [100] * 8)),
        # Both hubs were kept off the processor for a while.
        ([18, 11, 29, 9, 12, 8, 9, 7], {2: 80, 7: 78}, (True, [100] * 8)),
        ([109, 108, 108, 88, 88, 94, 119, 82], {6: 97, 7: 93}, (False, [100] * 8)),
        # The processors could not fill all the links at once.
        ([577, 573, 578, 773, 570, 636, 455, 567], {3: 1041, 6: 954}, (False, [1000] * 8)),
        ([11, 27, 52, 103, 124], {4: 190}, (False, [10, 25, 50, 100, 200])),
    ],
)
def test_links(together, stars, expected):
    assert read(together, stars) == expected


@pytest.mark.parametrize(("both_ways", "shared"), [(170, False), (105, True)])
def test_thin_links_on_a_switch_are_told_from_a_medium_by_sending_both_ways(both_ways, shared):
    everyone = {("a", "b"): 95, ("b", "c"): 10, ("c", "a"): 10}
    stars = {"b": {("a", "b"): 90, ("c", "b"): 10}}
    two_ways = {("a", "b"): both_ways / 2, ("b", "a"): both_ways / 2}
    assert figures.links("cab", everyone, stars).shared
    assert figures.links("cab", everyone, stars, two_ways).shared == shared


def test_luck_on_a_crowded_machine_is_not_taken_for_speed():
    assert [figures.busy_speed(seen, 16, crowd=4) for seen in (15, 4, 2, 0.5)] == [4, 4, 4, 0.5]
    assert figures.busy_speed(8, 16, crowd=1) == 8


def test_noise_does_not_change_a_round_figure():
    assert {figures.rounded_rate(mbit * MBIT) / MBIT for mbit in range(86, 106)} == {100}


def test_only_a_clear_gap_makes_a_tier():
    speeds = {"a": 10, "b": 3, "c": 13, "d": 2.5, "e": 0}
    assert figures.tiers(speeds, 1.6) == [["a", "c"], ["b", "d"], ["e"]]
    assert figures.evened(speeds, 1.6) == {"a": 11.5, "b": 2.75, "c": 11.5, "d": 2.75, "e": 0}
