from fractions import Fraction

import pytest

from design import Batch, Message, Plan, Server, Term, catalogue, draw, pictures


def test_a_picture_marks_jobs_and_sums():
    placement, shuffle = draw.figure(catalogue.plan("camr-6-2")).axes
    (jobs,) = placement.child_axes
    assert [label.get_text() for label in jobs.get_xticklabels()] == [f"job {j}" for j in range(4)]
    assert [text.get_text() for text in shuffle.texts].count("Σ") == 12


def test_a_picture_marks_racks_and_forwarded_messages():
    placement, shuffle = draw.figure(catalogue.plan("racks-6-3-2")).axes
    (racks,) = placement.child_axes
    assert [label.get_text() for label in racks.get_yticklabels()] == ["rack1", "rack2", "rack3"]
    senders = [line.get_markerfacecolor() for line in shuffle.lines if line.get_marker() == "D"]
    assert (len(senders), senders.count("white")) == (36, 12)


@pytest.mark.parametrize("name", ["camr-9-2", "racks-9-3-2"])
def test_the_traffic_is_what_each_server_receives(name):
    plan = catalogue.plan(name)
    heard = draw.figure(plan).axes[1].images[0].get_array().sum(axis=1)
    assert list(heard) == pytest.approx([float(part) for part in plan.received.values()])


def test_uneven_pieces_long_fractions_and_awkward_racks_are_drawn(tmp_path):
    tiny, parts = Fraction(1, 10**90), 10**80
    plan = Plan(
        (Server("a", "fast", (0,), "$\\x{$"), Server("b", "slow", (0,), "<b>")),
        (Batch(tiny, ("b",)), Batch(1 - tiny, ())),
        (Message("b", ("a",), (Term(0, 0, 1, parts, 7),)), Message("a", (), (Term(1, 0),))),
        forwarding=True,
    )
    pictures.save_figure(draw.figure(plan), tmp_path / "plan.svg")
    assert "$\\x{$" in (tmp_path / "plan.svg").read_text()
