"""The options that the executor's commands share."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, TypeVar

import click

from design import InputError

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
encoding_option = click.option(
    "--encoding", default="utf-8", show_default=True, help="Of text input."
)
CLUSTER = {
    "scheduler": "ADDRESS",
    "scheduler_file": "FILE",
    "tls_ca_file": "FILE",
    "tls_cert": "FILE",
    "tls_key": "FILE",
}


def cluster_options(command: Callable[..., T]) -> Callable[..., T]:
    for name, metavar in reversed(CLUSTER.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, metavar=metavar, help="As for `dask worker`.")(command)
    return command


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Keep what a job prints out of the result, be it from C code, a subprocess or a worker."""
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextmanager
def connected(given: dict[str, str | None]) -> Iterator["Client | None"]:
    """The client that the options name, if any. Takes those options out of `given`."""
    from executor.connect import remote_client

    address, file, *tls = (given.pop(name) for name in CLUSTER)
    if address is None and file is None:
        if any(tls):
            raise InputError("the TLS options need --scheduler or --scheduler-file")
        yield None
    else:
        with remote_client(address, file, *tls) as client:
            yield client
