import json
from xml.etree import ElementTree

import networkx
import pytest
import xgi
from matplotlib.colors import to_hex

import design
from design import draw, export, pictures
from tests.design.cases import named

AWKWARD = named("<b>&$\\x{$", "b0")


def test_a_small_picture_shows_each_mapping_and_what_each_receiver_decodes(k5):
    placement, shuffle = draw.figure(k5).axes
    colours = [to_hex(patch.get_facecolor()).upper() for patch in placement.patches]
    assert (colours.count(pictures.BLUE), colours.count(pictures.ORANGE)) == (12, 6)
    assert [(t.get_position(), t.get_text()) for t in shuffle.texts][:3] == [
        ((0, 2), "0"),
        ((0, 1), "1"),
        ((0, 0), "2"),
    ]


def test_a_large_picture_is_of_bounded_size():
    plan = design.build(300, "1/100", r_star=1)
    placement, shuffle, _ = draw.figure(plan).axes
    assert placement.images[0].get_array().shape == (200, 200, 4)
    assert len(placement.get_yticks()) <= 32
    heard = shuffle.images[0].get_array()
    assert heard[0, -1] > 0 == heard[-1, 0]


@pytest.mark.parametrize(
    ("ending", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_pictures_come_in_three_formats(run, tmp_path, ending, start):
    status, out, _ = run(f"draw --K 5 --lambda 0.6 --M 7 --output k5.{ending} --json")
    assert (status, json.loads(out)["batches"]) == (0, 6)
    assert (tmp_path / f"k5.{ending}").read_bytes().startswith(start)


def test_names_stay_text_in_pictures_and_notebooks(tmp_path):
    pictures.save_figure(draw.figure(AWKWARD), tmp_path / "plan.svg")
    name = AWKWARD.servers[0].name
    assert name in ElementTree.parse(tmp_path / "plan.svg").getroot().itertext()
    assert name in ElementTree.fromstring(AWKWARD._repr_html_()).itertext()


def test_a_notebook_shows_a_bounded_part_of_a_large_plan():
    html = design.build(16, 0.5, r_star=3, M=1000)._repr_html_()
    assert "448 batches" in html
    assert "and 548 more" in html
    assert "<td>0–2</td>" in html
    assert len(html) < 10_000


def test_networkx_reads_the_graphml_back(run, tmp_path, k5):
    assert run("export --K 5 --lambda 0.6 --M 12 --output k5.graphml")[0] == 0
    graph = networkx.read_graphml(tmp_path / "k5.graphml")
    assert [set(graph[f"b{i}"]) for i in range(6)] == [set(b.mappers) for b in k5.batches]
    assert graph.nodes["f2"] == {"bipartite": 0, "role": "fast", "reduces": "1"}
    assert graph.nodes["b1"] == {"bipartite": 1, "share": "1/6", "weight": 1 / 6, "files": "2–3"}


def test_a_server_named_like_a_batch_stays_apart(tmp_path):
    export.write_graphml(AWKWARD, tmp_path / "plan")
    assert set(networkx.read_graphml(tmp_path / "plan")) == {"<b>&$\\x{$", "b0", "b_0"}


def test_xgi_reads_the_hif_back(run, tmp_path, k5):
    assert run("export --K 5 --lambda 0.6 --output k5.hif.json")[0] == 0
    hypergraph = xgi.read_hif(tmp_path / "k5.hif.json")
    assert hypergraph.edges.members() == [set(batch.mappers) for batch in k5.batches]
    assert hypergraph.nodes["s1"]["role"] == "slow"
    assert hypergraph.edges[3]["share"] == "1/6"
