"""What the commands share: the options that choose a plan, and how errors end a command."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NoReturn

import click

from design import schemes
from design.builder import build
from design.errors import InputError
from design.formats.pda import InvalidArray, from_pda
from design.parameters import fast_servers
from design.plan import Plan
from design.plan.planfile import load
from design.storage import StrPath


@dataclass(frozen=True)
class PlanChoice:
    """The plan options as typed. One that was not given is None."""

    plan_file: str | None = None
    K: str | None = None
    lam: str | None = None
    beta: str | None = None
    r_star: str | None = None
    r: str | None = None
    M: str | None = None
    N: str | None = None
    scheme: str | None = None
    pda: str | None = None
    own: dict[str, str] = field(default_factory=dict)

    def given(self) -> Plan | dict[str, Any]:
        """The plan, if it comes from a file; or else the arguments given for `design.build`."""
        if self.plan_file is not None:
            self._allow("plan_file")
            return load(self.plan_file)
        if self.pda is not None:
            self._allow("pda", "K", "lam", "M", "N")
            return self._agreeing_with_lambda(from_pda(self.pda, self.K, M=self.M, N=self.N))
        return self._options

    def plan(self) -> Plan:
        """Load or build the plan."""
        given = self.given()
        if not given:
            raise InputError("give --plan FILE, or --K and --lambda")
        return given if isinstance(given, Plan) else build(**given)

    def refuse_overwriting(self, output: StrPath) -> None:
        """Raise InputError if `output` is the file that the plan comes from."""
        source = self.plan_file or self.pda
        if source and os.path.realpath(source) == os.path.realpath(output):
            raise InputError(f"the output would overwrite the input, {source}")

    @property
    def _options(self) -> dict[str, Any]:
        typed = vars(self) | self.own
        return {name: typed[name] for name in _OPTIONS if typed.get(name) is not None}

    def _allow(self, source: str, *others: str) -> None:
        for name, (flag, _, _) in _OPTIONS.items():
            if name not in (source, *others) and name in self._options:
                raise InputError(
                    f"{flag} cannot be used with {_OPTIONS[source][0]}, which fixes it"
                )

    def _agreeing_with_lambda(self, plan: Plan) -> Plan:
        a, K = len(plan.fast), len(plan.servers)
        if self.lam is not None and fast_servers(K, self.lam) != a:
            raise InputError(f"the array has {a} columns, so λ is {a}/{K}; got {self.lam}")
        return plan


_OPTIONS = {
    "plan_file": ("--plan", "FILE", "Read the plan from a file."),
    "K": ("--K", "COUNT", "Servers."),
    "lam": ("--lambda", "NUMBER", "Share of the servers that are fast: 0.6, 3/5 or 60%."),
    "beta": ("--beta", "NUMBER", "A fast server's map work over a slow server's."),
    "r_star": ("--r-star", "NUMBER", "Fast servers that map each batch, in place of --beta."),
    "r": ("--r", "NUMBER", "Servers that map each batch, where all servers reduce."),
    "M": ("--M", "COUNT", "Input files, if batches must be whole files."),
    "N": ("--N", "COUNT", "Reduce functions.  [default: one a reducer]"),
    "scheme": ("--scheme", "NAME", f"{', '.join(schemes.names())}.  [default: asymmetric]"),
    "pda": (
        "--pda",
        "FILE",
        "An array for the fast servers. With no --K, they send to each other.",
    ),
}
_OWN = {
    name: ("--" + name.replace("_", "-"), "LIST" if many else "COUNT", f"{text} ({family.name}).")
    for family in schemes.families().values()
    for name, text, many in family.parameters
    if name not in _OPTIONS
}
_OPTIONS |= _OWN


def option(name: str, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """One of the plan options, by the name of its field."""
    flag, metavar, text = _OPTIONS[name]
    return click.option(flag, name, metavar=metavar, help=text, **settings)


def plan_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the plan options to a click command, which gets them as one keyword, `choice`."""

    @wraps(command)
    def with_choice(*args: Any, **given: Any) -> Any:
        own = {name: value for name in _OWN if (value := given.pop(name)) is not None}
        choice = PlanChoice(**{name: given.pop(name) for name in _OPTIONS.keys() - _OWN}, own=own)
        return command(*args, choice=choice, **given)

    decorated: Callable[..., Any] = with_choice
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
        words = []
        for name, value in arguments:
            words += [_flags[name]] if value in ("", "True") else [_flags[name], value.strip('"')]
        return shlex.join(words)

    return _ARGUMENTS.sub(spelled, text)


def _flags_of(command: click.Command) -> Iterator[tuple[str, str]]:
    """The plan options, and the running command's flags, by parameter name and by their own."""
    yield from ((name, flag) for name, (flag, _, _) in _OPTIONS.items())
    if isinstance(command, click.Group) and sys.argv[1:]:
        command = command.commands.get(sys.argv[1], command)
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            flag = max(parameter.opts, key=len)
            yield str(parameter.name), flag
            yield flag.lstrip("-").replace("-", "_"), flag


def _notice_with_flags(record: logging.LogRecord) -> bool:
    record.msg, record.args = with_flags(record.getMessage()), None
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
