import random
import re
from fractions import Fraction
from itertools import combinations, product

import pytest

import verify
from design import InputError, build, from_pda
from design.analysis.derivation import derive, figures
from design.formats.pda import InvalidArray, violations
from design.formats.pdafile import read_table
from tests.design.cases import ARRAY

ROWS = [line.split() for line in ARRAY.splitlines()]
TABLE = [[None if cell == "*" else int(cell) for cell in row] for row in ROWS]


def typed(between, line="{}\n", cell="{}", star="*"):
    rows = (between.join(cell.format(star if c == "*" else c) for c in row) for row in ROWS)
    return "".join(line.format(row, number) for number, row in enumerate(rows, 1))


FORMS = {
    "tabs": typed("\t"),
    "commas": typed(", "),
    "semicolons": typed(";", "{};;\r\n;;;\r\n"),
    "no-break spaces": typed("\u00a0"),
    "spreadsheet": "\ufeffsep=;\r\n" + typed(";", ";{}\r\n", cell='"{}"'),
    "floats": re.sub(r"\d", r"\g<0>.0", typed(",")),
    "maths star": typed("  ", "\n  {}\n", star="∗"),
    "latex body": typed(" & ", "\t{} \\\\ \\hline % row\n", cell="${}$", star="\\ast"),
    "latex on one line": "$\\left(\\begin{array}{c|ccc}"
    + typed("&", "{}\\\\[2pt]")
    + "\\end{array}\\right)$",
    "pmatrix": "\\begin{pmatrix}\n" + typed(" & ", "{} \\\\\n", star="{\\star}") + "\\end{pmatrix}",
    "markdown": "| f1 | f2 | f3 | f4 |\n|--|:-:|--|--|\n" + typed(" | ", "| {} |\n", star="\\*"),
    "brackets": typed(", ", "[{}],\n"),
    "named matrix": "$\\mathbf{P} = \\begin{pmatrix}"
    + typed(" & ", "{} \\\\ ", star="{*}").removesuffix("\\\\ ")
    + "\\end{pmatrix}.$",
    "nested lists": "[" + typed(", ", "[{}], ", star='"*"') + "]",
    "sets for labels": "\\begin{tabular}{@{}c|cccc@{}}\n & 1 & 2 & 3 & 4 \\\\\n"
    + typed(" & ", "$\\{{{1}, 7\\}}$ & {0} \\\\\n")
    + "\\end{tabular}",
    "quoted sets": typed(",", '"{{{1},7}}",{0}\n'),
    "numbered rows and columns": ",0,1,2,3\n" + typed(",", "{1},{0}\n"),
    "numbered, with a corner": "Array\nrow 1 2 3 4\n" + typed(" ", "{1} {0}\n"),
    "numbered rows beneath names": "row;f1;f2;f3;f4\n" + typed(";", "{1};{0}\n"),
    "assigned": "P = [" + typed(" ", "{};\n") + "];",
    "copied from a PDF": re.sub(r" ?\* ?", "∗", ARRAY),
    "blocks": re.sub(r"(?m)^. .", r"\g<0> |", ARRAY),
    "parameters for a title": "(4,6,3,4) PDA\n" + ARRAY,
    "title and note": "Table 2: a (4, 6, 3, 4) PDA\n\n" + ARRAY + "\nA * means mapped\n",
    "header and labels": "batch,f1,f2,f3,f4\n" + typed(",", "W{1},{0}\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_tables_as_people_have_them(write, form):
    assert read_table(write(FORMS[form])) == TABLE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no table"),
        ("just words\n", "found no table"),
        (ARRAY.replace("* * 1 2", "* x 1 2"), "line 1: 'x' is neither"),
        (ARRAY.replace("3 4 * *", "3 4 * 1.5"), "line 6: '1.5' is neither"),
        (ARRAY.replace("* 2 3 *", "* 2 3"), "line 3 has 3 cells"),
        (typed(" & ").replace("4", "4,5"), "line 4: '4,5' is neither"),
        (typed(",", star=""), "empty cell"),
        (typed("\t", star=""), "empty cell"),
    ],
)
def test_unclear_tables_are_bad_input(write, text, message):
    with pytest.raises(InputError, match=message):
        from_pda(write(text), 9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1 2 3 4\n" + ARRAY, "column numbers"), (typed(" ", "{1} {0}\n"), "row numbers")],
)
def test_numbers_around_an_array_are_named_as_the_likely_cause(write, caplog, text, cause):
    with pytest.raises(InvalidArray):
        from_pda(write(text), 9)
    assert cause in caplog.text


def test_the_array_of_subsets_is_the_asymmetric_scheme(write):
    plan, core = from_pda(write(ARRAY), 6), build(6, "2/3", r_star=2)
    assert (plan.batches, plan.messages) == (core.batches, core.messages)
    assert derive(plan).value == plan.load == Fraction(1, 6)
    assert str(derive(plan).formula) == "S/(F*a)"
    assert figures(plan) == figures(core)


@pytest.mark.parametrize("text", ["* *\n1 2\n", "* 1 *\n1 * 2\n3 4 5\n", "* *\n", "1 2\n3 4\n"])
def test_irregular_arrays_are_proved(write, text):
    plan = from_pda(write(text), 5, N=6)
    assert verify.prove(plan).verdict == "proved"
    assert derive(plan).exact
    assert derive(plan).value == plan.load


@pytest.mark.parametrize(
    ("text", "cells", "reason"),
    [
        ("1 1\n* *", ((1, 1), (1, 2)), "same row"),
        ("1 2\n1 3\n* *", ((1, 1), (2, 1)), "same column"),
        ("1 2\n* 1\n3 *", ((1, 1), (2, 2), (1, 2)), "(1, 2) must be *"),
        ("* * *\n1 2 *", ((1, 3), (2, 3)), "column 3 has 2"),
    ],
)
def test_an_invalid_array_names_its_cells(write, text, cells, reason):
    with pytest.raises(InvalidArray, match=re.escape(reason)) as error:
        from_pda(write(text), 5)
    assert [violation.cells for violation in error.value.violations] == [cells]


def by_definition(table):
    cells = list(product(range(len(table)), range(len(table[0]))))
    return len({column.count(None) for column in zip(*table, strict=True)}) == 1 and all(
        i != j and k != m and table[i][m] is None and table[j][k] is None
        for (i, k), (j, m) in combinations(cells, 2)
        if table[i][k] is not None and table[i][k] == table[j][m]
    )


def test_the_checker_agrees_with_the_definition():
    rng = random.Random(7)
    tables = [
        [rng.choices([None, None, None, 1, 2, 3], k=3) for _ in range(3)] for _ in range(3000)
    ]
    verdicts = [by_definition(table) for table in tables]
    assert [not any(violations(table)) for table in tables] == verdicts
    assert 20 < sum(verdicts) < 2000


def test_an_array_needs_a_slow_server(write):
    with pytest.raises(InputError, match="above the array's 4 columns"):
        from_pda(write(ARRAY), 4)
