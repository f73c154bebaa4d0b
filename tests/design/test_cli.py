import doctest
import subprocess
import sys
from fractions import Fraction

import click
import pytest

import design
from design import builder
from design.errors import notice
from design.formula import derive
from tests.design.cases import ARRAY, K5


def test_the_options_choose_the_same_plan_as_python(run, tmp_path):
    line = "--K 6 --lambda 2/3 --scheme uncoded --beta 1/2 --M 9 --N 5"
    assert run(f"export {line} --output first.plan.json")[0] == 0
    assert run("export --plan first.plan.json --output second --format plan")[0] == 0
    expected = design.build(6, "2/3", scheme="uncoded", beta=0.5, M=9, N=5)
    assert design.load(tmp_path / "second") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export --output x.hif", "give --plan FILE, or --K"),
        ("export --plan x --K 5 --output x.hif", "--K cannot be used with --plan"),
        ("export --pda input --lambda 2/3 --output x.hif", "--lambda needs --K"),
        ("export --pda input --K 3 --output x.hif", "--K must be at least the array's 4 columns"),
        ("export --pda input --K 6 --beta 1 --output x.hif", "--beta cannot be used with --pda"),
        ("export --pda input --K 6 --lambda 0.5 --output x.hif", "4 columns, so λ is 4/6"),
        ("export --K 5 --lambda 0.6 --output x.json", "cannot tell the format"),
        ("export --K 5 --lambda 0.6 --output nowhere/x.hif", "cannot write nowhere/x.hif"),
        ("draw --K 5 --lambda 0.6 --output x.gif", ".png, .svg or .pdf"),
        ("compare --K 5 --lambda 0.6 --csv --json", "not both"),
        ("export --pda input --K 6 --format hif --output ./input", "overwrite the input"),
        ("compare --K 5 --lambda 1 --r-star 2", "no slow server"),
        ("export --K 5 --output x.hif", "give --lambda, the share"),
        ("export --K 5 --lambda 1 --output x.hif", "use --scheme conventional with --r\n"),
        (
            "export --K 40 --lambda .5 --r-star 10 --output x.hif",
            "--scheme resolvable --r-star 10",
        ),
        ("export --plan `K` --output x.hif", "cannot read `K`"),
        ("compare --K 5", "Missing option '--lambda'"),
    ],
)
def test_a_mistake_is_a_message_and_status_2(run, write, line, message):
    array = write(ARRAY)
    status, out, err = run(line)
    assert (status, out, array.read_text()) == (2, "", ARRAY)
    assert message in err


@pytest.mark.parametrize("servers", ["", "--K 4"])
def test_with_no_other_servers_an_arrays_columns_send(run, write, tmp_path, servers):
    write(ARRAY.removesuffix("3 4 * *\n"))
    assert run(f"export --pda input {servers} --output x.plan.json")[0] == 0
    plan = design.load(tmp_path / "x.plan.json")
    assert plan.senders == plan.fast == ("f1", "f2", "f3", "f4")
    assert plan.load == derive(plan).value == Fraction(7, 20)


def test_an_invalid_array_is_refuted_with_status_1(run, write):
    write("1 1\n* *\n")
    status, _, err = run("export --pda input --K 3 --output x.hif")
    assert status == 1
    assert "(1, 1) and (1, 2)" in err


def test_errors_and_notices_name_flags_only_while_a_command_runs(run, caplog):
    message = "pass `overwrite=True` or `link_rate`, to `dask worker` or `client`"

    @click.command()
    @click.option("--overwrite", is_flag=True)
    @click.option("--link-rate", "rate")
    def failing(overwrite, rate):
        notice(message)
        raise design.InputError(message)

    spelled = "pass --overwrite or --link-rate, to `dask worker` or `client`"
    assert run("", failing) == (2, "", f"Error: {spelled}\n")
    notice(message)
    assert caplog.messages == [spelled, message]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"messages"', '"K"', "field `K`"),
        ('"share"', '"job": 1, "share"', "`sums`"),
    ],
)
def test_a_files_keys_are_not_taken_for_arguments(run, write, old, new, message):
    write(K5.read_text().replace('"version": 1', '"version": 2').replace(old, new))
    assert message in run("export --plan input --output x.hif")[2]


def test_ctrl_c_is_status_130(run):
    @click.command()
    def interrupted():
        raise KeyboardInterrupt

    assert run("", interrupted)[0] == 130


def test_building_a_plan_imports_nothing_heavy_and_notices_reach_stderr():
    program = "import sys, design, design.cli; design.build(5, 0.6).load; print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert not {"sympy", "networkx", "matplotlib", "z3", "numpy", "dask"} & set(done.stdout.split())
    assert "chose r* = 2" in done.stderr


def test_the_example_in_the_docstring_runs():
    assert doctest.testmod(builder) == (0, 2)
