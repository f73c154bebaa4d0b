"""Use a cluster from a process on its host 0, since the caller may be outside the network."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from distributed import Client

from design import InputError
from executor.errors import RunFailed
from executor.lab.cluster import LabCluster

T = TypeVar("T")


def on_client(cluster: LabCluster, function: Callable[[Client], T]) -> T:
    """Return what the function returns there, or raise its InputError or RunFailed."""
    call = cluster.folder / "call.pickle"
    answer = cluster.folder / "answer.pickle"
    log = cluster.folder / "client.log"
    call.write_bytes(pickle.dumps(function))
    answer.unlink(missing_ok=True)
    arguments = [cluster.address, os.getcwd(), str(call), str(answer)]
    cluster.start(0, __name__, arguments, log).wait()
    if not answer.exists():
        raise RunFailed(f"the client's process failed:\n{log.read_text(errors='replace')}")
    result: T = pickle.loads(answer.read_bytes())
    if isinstance(result, InputError | RunFailed):
        raise result
    return result


def main() -> None:
    address, folder, call, answer = sys.argv[1:]
    os.chdir(folder)
    function = pickle.loads(Path(call).read_bytes())
    with Client(address, set_as_default=False) as client:
        try:
            result = function(client)
        except (InputError, RunFailed) as error:
            result = error
    Path(answer).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main()
