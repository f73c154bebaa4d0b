"""What a job costs for each byte, from a short trial on a worker."""

from distributed import Client
from xxhash import xxh3_64_hexdigest

from design.planner import Workload
from executor.errors import ServerLost
from executor.files import entry, protocol
from executor.files.planning.holdings import Holdings
from executor.io.pieces import whole_files
from executor.jobs import shipping
from executor.planning.cluster import call
from executor.planning.description import Description, speed_alone
from executor.planning.figures import rounded
from executor.planning.measuring import keep_costs
from executor.waiting import within

#: Seconds for a job's largest sample, and after which it is taken to be too slow to map twice.
TRIAL, TOO_SLOW = 0.05, 3.0
MOST_FILES = 16


async def with_costs(
    client: Client, job: shipping.Job, holdings: Holdings, found: Description, workload: Workload
) -> Workload | None:
    """None if the trial, on the fastest worker that has input, fails or takes too long.

    Raises ServerLost if that worker is lost meanwhile: the job may have killed it.
    """
    holders = {name for file in workload.files for name in file.holders}
    candidates = [node for node in found.cluster.servers if node.name in holders]
    if not candidates:
        return None
    node = max(candidates, key=lambda node: node.speed or 0)
    name, worker = node.name, found.workers[node.name]
    own_core = found.measurement.processors.get(worker.address)
    # The trial counts processor time, of which a worker under a quota gets less than all.
    speed = speed_alone(found.cluster, name) if node.cores else own_core and own_core.speeds.alone
    packed = shipping.pack(job, holdings.findings[worker].missing_modules)
    sizes = [(file.name, file.size) for file in workload.files]
    key = xxh3_64_hexdigest(packed + ascii(sizes).encode())
    costs = found.measurement.jobs.get(key)
    if costs is None:
        own = [(file.name, file.size) for file in workload.files if name in file.holders]
        pieces = whole_files(dict(own[:: len(own) // MOST_FILES + 1]))
        request = protocol.TryJob(packed, holdings.intake.reader, pieces, len(found.workers), TRIAL)
        try:
            costs = await within(TOO_SLOW, call(client, worker, entry.serve, "", request))
        except TimeoutError:
            return None
        except OSError:
            raise ServerLost(name, "was lost while it tried the job") from None
        if costs:
            await keep_costs(client, key, costs)
    if not (costs and speed):
        return None
    ratios = rounded(costs.map_speed) / speed, rounded(costs.reduce_speed) / speed
    return Workload(workload.files, float(f"{costs.value_ratio:.2g}"), *ratios)
