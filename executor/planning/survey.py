"""Before any work: what does this worker have?"""

from importlib.util import find_spec

import psutil
from distributed import Worker
from distributed.system import MEMORY_LIMIT

from executor.files.protocol import Findings, Survey
from executor.io.listing import list_files
from executor.planning.versions import versions

SMALLEST_BUDGET = 1 << 20


def survey(request: Survey, worker: Worker) -> Findings:
    return Findings(
        versions(request.packages),
        list_files(request.patterns),
        [name for name in request.modules if find_spec(name) is None],
        budget(worker),
        _mtu(worker.ip),
    )


def budget(worker: Worker) -> int:
    """A fifth of the room below the point at which Dask pauses the worker.

    Three fifths go to own values, values for coding and messages, and the rest to the job itself.
    """
    manager = worker.memory_manager
    pause_at = (manager.memory_limit or MEMORY_LIMIT) * (manager.memory_pause_fraction or 1)
    return max(int(pause_at - worker.monitor.get_process_memory()) // 5, SMALLEST_BUDGET)


def _mtu(host: str) -> int:
    interfaces = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        if name in interfaces and any(entry.address == host for entry in addresses):
            return int(interfaces[name].mtu) or 1500
    return 1500
