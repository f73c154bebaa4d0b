"""What the commands share: the options that choose a plan, and how errors end a command."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import click

from design import parse, schemes
from design.builder import build
from design.errors import InputError
from design.fileio import StrPath
from design.parameters import fast_servers
from design.pda import InvalidArray, from_pda
from design.plan import Plan
from design.plan.planfile import load

_Command = Callable[..., object]


@dataclass(frozen=True)
class PlanChoice:
    """The plan options that were given, as typed. Only the commands use it."""

    options: dict[str, str] = field(default_factory=dict)

    def given(self) -> Plan | dict[str, Any]:
        """The plan, if it comes from a file; or else the arguments given for `design.build`."""
        options = self.options
        if "plan" in options:
            self._allow("plan")
            return load(options["plan"])
        if "pda" not in options:
            return dict(options)
        self._allow("pda", "K", "lam", "M", "N")
        plan = from_pda(options["pda"], options.get("K"), M=options.get("M"), N=options.get("N"))
        if "lam" in options:
            self._check_lambda(plan, options["lam"])
        return plan

    def _check_lambda(self, plan: Plan, lam: str) -> None:
        """An array's columns fix λ, so one that is given must agree."""
        a = len(plan.fast)
        K = len(plan.servers)
        if "K" not in self.options and parse.number(lam, "λ").value != 1:
            raise InputError("--pda with --lambda needs --K, the number of all servers")
        if fast_servers(K, lam) != a:
            raise InputError(f"the array has {a} columns, so λ is {a}/{K}; got {lam}")

    def plan(self) -> Plan:
        """Load or build the plan."""
        given = self.given()
        if not given:
            raise InputError("give --plan FILE, or --K and --lambda")
        return given if isinstance(given, Plan) else build(**given)

    def refuse_overwriting(self, output: StrPath) -> None:
        """Raise InputError if `output` is the file that the plan comes from."""
        source = self.options.get("plan") or self.options.get("pda")
        if source and os.path.realpath(source) == os.path.realpath(output):
            raise InputError(f"the output would overwrite the input, {source}")

    def _allow(self, source: str, *others: str) -> None:
        for name in self.options:
            if name not in (source, *others):
                raise InputError(f"`{name}` cannot be used with `{source}`, which fixes it")


class _Flag(NamedTuple):
    name: str
    metavar: str
    help: str


def _plan_flags() -> dict[str, _Flag]:
    """The plan options, by their arguments' names."""
    flags = {
        "plan": _Flag("--plan", "FILE", "Read the plan from a file."),
        "K": _Flag("--K", "COUNT", "Servers."),
        "lam": _Flag("--lambda", "NUMBER", "Share of the servers that are fast: 0.6, 3/5 or 60%."),
        "beta": _Flag("--beta", "NUMBER", "A fast server's map work over a slow server's."),
        "r_star": _Flag(
            "--r-star", "NUMBER", "Fast servers that map each batch, in place of --beta."
        ),
        "r": _Flag("--r", "NUMBER", "Servers that map each batch, where all servers reduce."),
        "M": _Flag("--M", "COUNT", "Input files, if batches must be whole files."),
        "N": _Flag("--N", "COUNT", "Reduce functions.  [default: one a reducer]"),
        "scheme": _Flag(
            "--scheme", "NAME", f"{', '.join(schemes.names())}.  [default: asymmetric]"
        ),
        "pda": _Flag(
            "--pda", "FILE", "An array for the fast servers. With no --K, they send to each other."
        ),
    }
    common = set(flags)
    for scheme in schemes.every():
        for own in scheme.parameters:
            if own.name not in common:
                name = "--" + own.name.replace("_", "-")
                metavar = "LIST" if own.many else "COUNT"
                flags[own.name] = _Flag(name, metavar, f"{own.help} ({scheme.name}).")
    return flags


_OPTIONS = _plan_flags()

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


def option(
    name: str, *, required: bool = False, multiple: bool = False
) -> Callable[[_Command], _Command]:
    """One of the plan options, by its argument's name."""
    flag = _OPTIONS[name]
    return click.option(
        flag.name, name, metavar=flag.metavar, help=flag.help, required=required, multiple=multiple
    )


def plan_options(command: _Command) -> _Command:
    """Add the plan options to a click command, which gets them as one keyword, `choice`."""

    @wraps(command)
    def with_choice(*args: object, **given: str | None) -> object:
        typed = {}
        for name in _OPTIONS:
            value = given.pop(name)
            if value is not None:
                typed[name] = value
        return command(*args, choice=PlanChoice(typed), **given)

    decorated: _Command = with_choice
    for name in reversed(_OPTIONS):
        decorated = option(name)(decorated)
    return decorated


# The library's messages put arguments in backticks: `lam`, or `scheme="resolvable", r_star=3`.
# msgspec puts a file's keys in them too, but after the word "field".
_ARGUMENT = r'(\w+)(?:=("[^"`]*"|[\w./]+))?'
_ARGUMENTS = re.compile(rf"(?<!field )`({_ARGUMENT}(?:, {_ARGUMENT})*)`")
_flags: dict[str, str] = {}


def with_flags(text: str) -> str:
    """Spell the arguments that a message names as the running program's flags."""

    def spelled(match: re.Match[str]) -> str:
        arguments = re.findall(_ARGUMENT, match[1])
        typed_by_user = any(match[0] in word for word in sys.argv)
        if typed_by_user or any(name not in _flags for name, _ in arguments):
            return match[0]
        words: list[str] = []
        for name, value in arguments:
            words.append(_flags[name])
            if value not in ("", "True"):
                words.append(value.strip('"'))
        return shlex.join(words)

    return _ARGUMENTS.sub(spelled, text)


def _flags_of(command: click.Command) -> Iterator[tuple[str, str]]:
    """The plan options, and the running command's flags, by parameter name and by their own."""
    for name, plan_flag in _OPTIONS.items():
        yield name, plan_flag.name
    if isinstance(command, click.Group) and sys.argv[1:]:
        command = command.commands.get(sys.argv[1], command)
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            flag = max(parameter.opts, key=len)
            yield str(parameter.name), flag
            yield flag.lstrip("-").replace("-", "_"), flag


def _notice_with_flags(record: logging.LogRecord) -> bool:
    record.msg = with_flags(record.getMessage())
    record.args = None
    return True


def main(command: click.Command, **flags: str) -> NoReturn:
    """Run a command, and end a user's mistake with a message and its exit status.

    `flags` gives the flag for each of the library's arguments that has no option of its name.
    """
    for stream in (sys.stdout, sys.stderr):
        # A terminal that cannot show λ should not stop the command.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    _flags.update(_flags_of(command), **flags)
    logging.getLogger("coded_shuffle").addFilter(_notice_with_flags)
    try:
        status = command.main(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except InputError as error:
        _stop(f"Error: {with_flags(str(error))}", 2)
    except InvalidArray as error:
        _stop(f"Refuted: {error}", 1)
    except (click.Abort, KeyboardInterrupt):
        _stop("Interrupted.", 130)
    finally:
        _flags.clear()
    sys.exit(status if isinstance(status, int) else 0)


def _stop(message: str, status: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)
