"""Which files each server must hold, so that it reads none over the network."""

import os
from collections.abc import Iterable, Mapping

from design import InputError, Plan
from design.describe import counted
from design.plan.validate import validate
from design.units import readable_size
from executor.io.inputs import Files
from executor.io.listing import absolute
from executor.jobs.shipping import find_job


def files_by_server(
    job: str, inputs: Iterable[str], plan: Plan, encoding: str, only: str | None = None
) -> dict[str, dict[str, int]]:
    """The size of each file that a server maps any part of."""
    validate(plan)
    needs: dict[str, dict[str, int]] = {server.name: {} for server in plan.servers}
    if only is not None and only not in needs:
        raise InputError(f"`server` names {only!r}, but the servers are {', '.join(needs)}")
    files = Files([*map(absolute, inputs)], find_job(job).reader(encoding))
    for number, pieces in files.cut(plan).batches.items():
        for name in plan.batches[number].mappers:
            needs[name].update((str(piece.name), piece.size) for piece in pieces)
    return needs if only is None else {only: needs[only]}


def as_rsync_list(paths: Iterable[str], null: bool) -> bytes:
    lines = [os.fsencode(path) for path in paths]
    if not null and (broken := [line for line in lines if b"\n" in line or b"\r" in line]):
        raise InputError(f"{os.fsdecode(broken[0])!r} has a line end in its name; pass `null=True`")
    return b"".join(line + (b"\0" if null else b"\n") for line in lines)


def as_text(needs: Mapping[str, Mapping[str, int]]) -> str:
    lines = []
    for server, files in needs.items():
        size = readable_size(sum(files.values()))
        lines.append(f"{server}: {counted(len(files), 'file', 'files')}, {size}")
        lines += (f"  {path}" for path in files)
    return "\n".join(lines)
