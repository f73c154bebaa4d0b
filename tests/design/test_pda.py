import random
import re
from fractions import Fraction
from itertools import combinations, product

import pytest

import verify
from design import InputError, build, from_pda
from design.formula import derive, figures
from design.pda import InvalidArray, violations
from design.pda.table import read_table
from tests.design.cases import ARRAY

ROWS = [line.split() for line in ARRAY.splitlines()]
TABLE = [[None if cell == "*" else int(cell) for cell in row] for row in ROWS]


def typed(between, line="{}\n", cell="{}", star="*"):
    rows = (between.join(cell.format(star if c == "*" else c) for c in row) for row in ROWS)
    return "".join(line.format(row, number) for number, row in enumerate(rows, 1))


FORMS = {
    "tabs": typed("\t"),
    "commas": typed(", "),
    "two tabs": typed("\t\t"),
    "tabs that align": typed("\t").replace("1\t", "1\t\t"),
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
        (typed(" ", star=" "), "no star.*empty cells"),
        (",1\n1,\n", "empty cell"),
        ("\t1\n1\t\n", "empty cell"),
        (re.sub(r"(?m)^(.),.", r"\1,", typed(",")), "empty cell.*delete that column"),
        (re.sub(r"(?m)^(.)\t.", "\\1\t", typed("\t")), "empty cell.*delete that column"),
        ("W1,W2,W3,W4\n" + re.sub(r"(?m)^.", "", typed(",")), "under 'W1' on line 1 is empty"),
        ("W1,W2,W3,W4\n" + re.sub(r"(?m).$", "", typed(",")), "under 'W4' on line 1 is empty"),
        ("* a b\na * c\nb 3 *\n", "line 3: '3' is neither"),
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


MIDDLE = "".join(ARRAY.splitlines(keepends=True)[1:-1])


@pytest.mark.parametrize(
    "row",
    [
        "43**",
        "4 3 * * <- new row added by me",
        "4,3,*,*,checked twice,by me,on Monday",
        "The array P = * * 2 1",
        "row six: 4 3**",
        "4 3 x x",
        "4 3 x x (new)",
        "4 3 - -",
        "4 3 star star",
        "x y z *",
        "x x x x",
        "4-3-*-*",
        "4:3:*:*",
        "4-3-2-1",
        "4 3 2 1 is the last row",
        "4 * and so on",
        "{4,3,2,1}}",
        "#REF!,3,*,*",
        "...",
        r"\vdots & \vdots & \vdots & \vdots",
    ],
)
@pytest.mark.parametrize(("layout", "number"), [("{row}\n{rest}", 1), ("{rest}{row}\n", 5)])
def test_what_could_be_a_row_is_never_left_out(write, row, layout, number):
    with pytest.raises(InputError, match=f"line {number}"):
        read_table(write(layout.format(row=row, rest=MIDDLE)))


@pytest.mark.parametrize(
    "note",
    [
        "Table 2. * marks a mapped batch",
        "Fig. 3: A 6 x 4 array with 3 stars a column",
        "**Table 1**",
        "*** My array ***",
        "K = 4, F = 6, Z = 3, S = 4, r* = 2",
        "K=4 F=6",
        "* = a star",
        "Page 1 of 1",
        "Exported 2024-01-05 10:30",
        "05/01/2024",
        "Source: vol. 63, no. 9, pp. 5821-5833, 2017",
        "User 1,User 2,User 3,User 4",
        "A_1",
        "(a)",
    ],
)
def test_real_titles_and_notes_are_left_out(write, note):
    assert read_table(write(f"{note}\n{ARRAY}{note}\n")) == TABLE


def test_a_header_may_number_the_columns(write):
    assert read_table(write(f"server 1 2 3 4\n{ARRAY}")) == TABLE


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("a * b\nb a *\n", [["a", None, "b"], ["b", "a", None]]),
        ("f1 f2 f3\n1 * 2\n2 1 *\n", [[1, None, 2], [2, 1, None]]),
        ("W1 1 2\nW2 * 1\nW3 2 *\n", [[1, 2], [None, 1], [2, None]]),
        (r"[* 1]\\[1 *]\\[1 2]", [[None, 1], [1, None], [1, 2]]),
    ],
)
def test_entries_are_not_taken_for_labels_or_markup(write, text, table):
    assert read_table(write(text)) == table


def test_a_first_column_that_may_be_labels_or_entries_is_refused(write):
    with pytest.raises(InputError, match="row labels or entries"):
        read_table(write("A * c\nB c *\n"))


def test_an_empty_last_column_is_not_left_out_in_silence(write, caplog):
    read_table(write(FORMS["markdown"]))
    assert "empty column" not in caplog.text
    assert len(read_table(write(re.sub(r"(?m).$", "", typed(","))))[0]) == 3
    assert "an empty column at the edge is left out" in caplog.text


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
        ("a a *\n* * b", ((1, 1), (1, 2)), "a is at"),
    ],
)
def test_an_invalid_array_names_its_cells(write, text, cells, reason):
    with pytest.raises(InvalidArray, match=re.escape(reason)) as error:
        from_pda(write(text), 5)
    assert [violation.cells for violation in error.value.violations] == [cells]


def by_definition(table):
    cells = list(product(range(len(table)), range(len(table[0]))))
    return all(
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
    assert 20 < sum(verdicts) < 2900


def test_an_array_needs_a_server_for_each_column(write):
    with pytest.raises(InputError, match="at least the array's 4 columns"):
        from_pda(write(ARRAY), 3)


@pytest.mark.parametrize(
    ("text", "load"),
    [
        (ARRAY, Fraction(1, 4)),
        ("* 1 * 2 * 0\n0 * * 3 1 *\n* 3 0 * 2 *\n2 * 1 * * 3\n", Fraction(1, 4)),
        (ARRAY.removesuffix("3 4 * *\n"), Fraction(7, 20)),
        ("* 1 2\n1 * 3\n", Fraction(4, 6)),
        # The last column holds both terms of the XOR, but the array gives it no part in it.
        ("* 1 *\n1 * *\n", Fraction(2, 6)),
    ],
)
def test_columns_send_to_each_other(write, text, load):
    plan = from_pda(write(text))
    assert (plan.load, verify.prove(plan).verdict) == (load, "proved")
    assert from_pda(write(text), len(plan.servers)) == plan
    assert plan.fast == tuple(server.name for server in plan.servers)
    assert verify.prove(from_pda(write(text), M=2, N=7)).verdict == "proved"


def test_columns_may_have_unequal_stars_beside_slow_servers(write):
    plan = from_pda(write(ARRAY.removesuffix("3 4 * *\n")), 6)
    assert (plan.load, verify.prove(plan).verdict) == (Fraction(4, 20), "proved")


def test_columns_cannot_send_a_row_that_none_maps(write):
    with pytest.raises(InvalidArray, match="row 3 has no star"):
        from_pda(write("* 1\n1 *\n2 3\n"))


@pytest.mark.parametrize(
    "labels",
    [
        "a b c d",
        "a a' b A",
        r"\alpha \beta γ \delta",
        "s_1 s_{2} s_{12} s_{1,2}",
        r"\{1,2,3\} \{1,2,4\} \{1,3,4\} \{2,3,4\}",
        "{1} {1,2} {1,3} {1,2,3}",
        "(1,2) (2,1) (1,1) (2,2)",
        "({1,2},1) ({1,2},2) ({1,3},1) ({1,3},2)",
    ],
)
@pytest.mark.parametrize(
    "text",
    [
        ARRAY,
        typed(","),
        typed(" & ", "{} \\\\\n", cell="${}$"),
        "batch,Server1,Server2,Server3,Server4\n" + typed(",", "Z,{0}\n"),
    ],
)
def test_labels_may_be_letters_sets_or_tuples(write, labels, text):
    spelt = re.sub(r"(?<!r)\d", lambda digit: labels.split()[int(digit[0]) - 1], text)
    plan, plain = from_pda(write(spelt)), from_pda(write(ARRAY))
    assert (plan.batches, set(plan.messages)) == (plain.batches, set(plain.messages))


def test_a_set_is_the_same_in_any_order_and_row_labels_are_not_entries(write):
    text = "& 1 & 2 & 3\n{1} & * & {1,2} & {1,3}\n{2} & {2, 1} & * & {2,3}\n{3} & {3,1} & {3,2} & *"
    assert read_table(write(text)) == [
        [None, "{1,2}", "{1,3}"],
        ["{1,2}", None, "{2,3}"],
        ["{1,3}", "{2,3}", None],
    ]
