"""What the commands share: the options that choose a plan, and how errors end a command."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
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

    def plan(self) -> Plan:
        """Load or build the plan."""
        if self.plan_file is not None:
            self._allow("plan_file")
            return load(self.plan_file)
        if self.K is None:
            wanted = "--pda needs --K" if self.pda else "give --plan FILE, or --K and --lambda"
            raise InputError(wanted)
        if self.pda is not None:
            self._allow("pda", "K", "lam", "M", "N")
            return self._agreeing_with_lambda(from_pda(self.pda, self.K, M=self.M, N=self.N))
        return build(
            self.K,
            self.lam,
            beta=self.beta,
            r_star=self.r_star,
            r=self.r,
            M=self.M,
            N=self.N,
            scheme=self.scheme or "asymmetric",
        )

    def refuse_overwriting(self, output: StrPath) -> None:
        """Raise InputError if `output` is the file that the plan comes from."""
        source = self.plan_file or self.pda
        if source and os.path.realpath(source) == os.path.realpath(output):
            raise InputError(f"the output would overwrite the input, {source}")

    def _allow(self, source: str, *others: str) -> None:
        for name, (flag, _, _) in _OPTIONS.items():
            if name not in (source, *others) and getattr(self, name) is not None:
                raise InputError(
                    f"{flag} cannot be used with {_OPTIONS[source][0]}, which fixes it"
                )

    def _agreeing_with_lambda(self, plan: Plan) -> Plan:
        a, K = sum(server.role == "fast" for server in plan.servers), len(plan.servers)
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
    "pda": ("--pda", "FILE", "Put this placement delivery array on the fast servers."),
}


def option(name: str, **settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """One of the plan options, by the name of its field."""
    flag, metavar, text = _OPTIONS[name]
    return click.option(flag, name, metavar=metavar, help=text, **settings)


def plan_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the plan options to a click command, which gets them as one keyword, `choice`."""

    @wraps(command)
    def with_choice(*args: Any, **given: Any) -> Any:
        choice = PlanChoice(**{field.name: given.pop(field.name) for field in fields(PlanChoice)})
        return command(*args, choice=choice, **given)

    decorated: Callable[..., Any] = with_choice
    for name in reversed(_OPTIONS):
        decorated = option(name)(decorated)
    return decorated


def main(command: click.Command) -> NoReturn:
    """Run a command, and end a user's mistake with a message and its exit status."""
    for stream in (sys.stdout, sys.stderr):
        # A terminal that cannot show λ should not stop the command.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = command.main(standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except InputError as error:
        _stop(f"Error: {error}", 2)
    except InvalidArray as error:
        _stop(f"Refuted: {error}", 1)
    except (click.Abort, KeyboardInterrupt):
        _stop("Interrupted.", 130)
    sys.exit(status if isinstance(status, int) else 0)


def _stop(message: str, status: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)
