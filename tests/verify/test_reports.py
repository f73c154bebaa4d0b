"""What people read: the screen, LaTeX and notebooks."""

import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

import design
from tests.verify import plans
from tests.verify.plans import REFERENCE
from verify import prove

AWKWARD = {"f1": "[red]a[/b]", "f2": "<b>&amp;", "f3": r"\input{x}%$_#^~", "s1": "a--b :smile:"}


def test_reference_example_fits_one_screen(run):
    lines = run(REFERENCE).lines
    assert len(lines) <= 30
    assert lines[0].endswith("r = 3, r* = 2, μ₁ = 2/3, μ₂ = 1/2, β = 4/3")
    assert {
        "f1 fast 0, 1, 3, 4 2/3 0",
        "0 s1 f3, f2, f1 v(0, 2) ⊕ v(1, 1) ⊕ v(2, 0)",
        "L = C(a, r* + 1)/(a·C(a, r*)) = (a - r*)/(a·(r* + 1))",
        "Load L 1/9 1/3 2/15 1/9",
        "Batches 6 6 10 6",
        "Optimal: with this placement and these reducers, no shuffle of any kind has a lower load.",
    } <= set(lines)
    assert lines[-1].startswith("Verdict: proved.")


def test_large_plan_fits_too_and_shows_its_batches(run):
    lines = run("--K 40 --lambda 0.5 --r-star 4 --scheme resolvable").lines
    assert len(lines) <= 30
    assert "Batches 2,500 2,500 658,008 2,500" in lines
    assert lines[-2].endswith("the least load of any shuffle is from 4/25 to 1/5.")


def test_waste_is_pointed_out(run, k5):
    plan = plans.with_message(k5, 0, receivers=("f1", "f2", "f3", "s2"))
    result = run(plan=replace(plan, messages=(*plan.messages, k5.messages[1])))
    assert result.status == 0
    assert {"message 0 not needed by s2", "message 2 nobody needs it"} <= set(result.lines)


def test_theorem_derives_the_load_the_gain_and_the_condition(run):
    result = run("--theorem --json")
    assert (result.status, result.data["verdict"]) == (0, "proved")
    assert [result.data[key] for key in ("L", "gain", "beats_conventional")] == [
        "(a - r*)/(a·(r* + 1))",
        "r* + 1",
        "λ < r*/(r* + 1)",
    ]


def test_names_stay_text_on_screen(run, k5):
    out = run(plan=plans.renamed(k5, AWKWARD)).out
    assert all(name in out for name in AWKWARD.values())


def test_latex_has_the_derivation_and_the_tables(run):
    out = run(f"{REFERENCE} --latex").out
    assert r"= \frac{a - {r^*}}{a \left({r^*} + 1\right)}$" in out
    assert r"Load L & $\frac{1}{9}$ & $\frac{1}{3}$ & $\frac{2}{15}$ & $\frac{1}{9}$ \\" in out
    tables = re.findall(r"\\begin{tabular}{(l+)}(.*?)\\end{tabular}", out, re.DOTALL)
    assert len(tables) == 5
    for columns, body in tables:
        assert {row.count("&") + 1 for row in body.split(r"\\")[:-1]} == {len(columns)}
    assert out.isascii()


def test_names_stay_text_in_latex(run, k5):
    out = run("--latex", plan=plans.renamed(k5, AWKWARD)).out
    assert r"\textbackslash{}input\{x\}\%\$\_\#\textasciicircum{}\textasciitilde{} & fast" in out
    assert "\n{[}red{]}a{[}/b{]} & fast" in out
    assert "a-{}-b" in out


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(run, k5):
    wrong = plans.renamed(replace(k5, messages=k5.messages[:1] * 2), AWKWARD)
    lines = [f"{REFERENCE} --M 8", f"{REFERENCE} --tolerate 1", "--theorem"]
    parts = [run("--latex", plan=wrong).out, *(run(f"{line} --latex").out for line in lines)]
    assert all("tabular" in part for part in parts)
    preamble = r"\documentclass{article}\usepackage{amsmath}\begin{document}"
    Path("paper.tex").write_text("\n".join([preamble, *parts, r"\end{document}"]))
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert done.returncode == 0, done.stdout


def test_notebook_shows_a_refutation_with_names_as_text(k5):
    proof = prove(plans.renamed(replace(k5, messages=k5.messages[1:]), AWKWARD))
    page = ElementTree.fromstring(proof._repr_html_())
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert ["<b>&amp;", "1", "1", "needs it, but no message holds it"] in rows
    assert ["Batches", "6", "6", "10", "6"] in rows
    assert page[-1].text == "Verdict: refuted. 3 failures."


def test_notebook_view_of_a_large_proof_is_small():
    proof = prove(replace(design.build(16, "1/2", r_star=3), messages=()))
    assert len(proof.failures) == 2240
    assert len(proof._repr_html_()) < 10_000
    assert repr(proof) == "<Proof: refuted, L = 0 with 448 batches, 2240 failures>"
