"""Which worker runs each output: a first share by size, and then moves by measured pace.

A split's rows stay where they were made until an output fetches them, so any worker may take any
output that has not begun. That is how a slow worker is relieved, and how a new one gets work.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean, median_low
from typing import NamedTuple

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from executor.frames.scheduler import graph

#: An output is large if it has this many times the mean size.
LARGE = 2
#: Seconds that a move must save, and that a worker must have lost to count as slow.
LEAST_GAIN = 0.1
LEAST_DELAY = 0.25
#: A worker that is this many times quicker than another relieves it before it is idle itself.
FAR_QUICKER = 3
#: No worker is taken to be more times slower than this, so in a long shuffle each gets a trial.
SLOWEST = 10


def share_out(sizes: Mapping[int, int], workers: Sequence[WorkerState]) -> dict[int, str]:
    """A worker for each output. `sizes` are the outputs' bytes, by their numbers.

    The large ones are spread out. The rest go in ranges, since neighbours are fetched together.
    """
    mean = fmean(sizes.values()) or 1
    costs = {number: size + mean for number, size in sizes.items()}  # even an empty one takes time
    loads = dict.fromkeys(workers, 0.0)
    chosen = {}
    for number in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if sizes[number] > LARGE * mean:
            worker = min(workers, key=lambda worker: loads[worker] / worker.nthreads)
            loads[worker] += costs[number]
            chosen[number] = worker.address

    # Lay the workers' remaining room end to end, and the other outputs alongside it.
    per_thread = sum(costs.values()) / sum(worker.nthreads for worker in workers)
    rooms = [max(per_thread * worker.nthreads - loads[worker], 0) for worker in workers]
    ends = list(accumulate(rooms))
    rest = sorted(sizes.keys() - chosen.keys())
    scale = ends[-1] / sum(costs[number] for number in rest)
    filled = 0.0
    for number in rest:
        middle = (filled + costs[number] / 2) * scale
        chosen[number] = workers[bisect_left(ends, middle)].address
        filled += costs[number]
    return chosen


class TaskMove(NamedTuple):
    task: TaskState
    giver: WorkerState
    taker: WorkerState


@dataclass
class Progress:
    """The splits or the outputs of a shuffle, and how quickly each worker gets through them."""

    unfinished: set[Key]
    #: A task moves only if it would then be done this many times sooner.
    margin: float
    #: In seconds. Moving one of a plan's replicas ends the plan.
    first_move_costs: float = 0.0
    #: The bytes of each task's rows, if known, and the time that moving them would add.
    sizes: Mapping[Key, int] = field(default_factory=dict)
    seconds_per_byte: float = 0.0
    #: Workers that are given no task.
    excluded: Collection[str] = ()
    #: How many times slower than the others a worker is taken to be, until it finishes a task.
    slowness: Mapping[str, float] = field(default_factory=dict)
    #: By worker, the seconds for which it has had tasks, and the tasks and bytes it has finished.
    busy: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    done: Counter[str] = field(default_factory=Counter)
    done_bytes: Counter[str] = field(default_factory=Counter)
    #: The last move of each task. A worker refuses to give up one that it has begun.
    last_moves: dict[Key, TaskMove] = field(default_factory=dict)

    def note_done(self, key: Key, worker: str) -> None:
        if key in self.unfinished:
            self.unfinished.remove(key)
            self.done[worker] += 1
            self.done_bytes[worker] += self.sizes.get(key, 0)

    def add_time(self, workers: Collection[WorkerState], seconds: float) -> None:
        for worker in workers:
            if any(task.key in self.unfinished for task in worker.processing):
                self.busy[worker.address] += seconds

    def slow_workers(self, patience: float) -> dict[str, float]:
        """How many times slower than usual each is, for those that are slower than `patience`."""
        if not self.done:
            return {}
        usual_pace = median_low(self.busy[worker] / done for worker, done in self.done.items())
        usual_size = median_low(
            self.done_bytes[worker] / done for worker, done in self.done.items()
        )
        slow = {}
        for worker, done in self.done.items():
            tasks = max(done, self.done_bytes[worker] / max(usual_size, 1))  # large ones count more
            expected = max(usual_pace * tasks, 0.001)
            if self.busy[worker] > max(patience * expected, expected + LEAST_DELAY):
                slow[worker] = min(self.busy[worker] / expected, SLOWEST)
        return slow

    def moves(
        self,
        scheduler: Scheduler,
        under_way: Collection[TaskState],
        allowed: Callable[[TaskState], Collection[str]],
    ) -> list[TaskMove]:
        """Give the last tasks of whoever would finish last to whoever would finish them first.

        A move wastes what the giver has fetched ahead, so noise must cause none. A giver is taken
        at its best pace and a taker at its worst, and a taker must be nearly idle or far quicker.
        """
        lengths, movable = self._queues(scheduler.running, under_way)
        best = {worker: self._best_pace(worker) for worker in movable}
        worst = self._worst_paces(scheduler.running, best)
        nearly_idle = {worker for worker in worst if lengths[worker] <= worker.nthreads}

        def would_finish(taker: WorkerState) -> float:
            return max(lengths[taker] + 1, taker.nthreads) * worst[taker]

        def may_relieve(taker: WorkerState, giver: WorkerState) -> bool:
            is_far_quicker = best[giver] > FAR_QUICKER * worst[taker]
            has_shown_it = self.busy[giver.address] > 2 * LEAST_DELAY
            return taker is not giver and (
                taker in nearly_idle or (is_far_quicker and has_shown_it)
            )

        moves = []
        while movable and worst:
            giver = max(movable, key=lambda worker: lengths[worker] * best[worker])
            limit = lengths[giver] * best[giver] / self.margin - LEAST_GAIN - self.first_move_costs
            if min(map(would_finish, worst)) >= limit:
                break
            tasks = movable.pop(giver)
            tasks.sort(key=graph.priority)  # quick when they are sorted already
            task = tasks.pop()
            addresses = allowed(task)
            takers = [one for one in worst if one.address in addresses and may_relieve(one, giver)]
            taker = min(takers, key=would_finish, default=None)
            if taker is None or would_finish(taker) + self._delay(scheduler, task, taker) >= limit:
                continue  # this giver keeps all its tasks
            if tasks:
                movable[giver] = tasks
            lengths[giver] -= 1
            lengths[taker] += 1
            self.first_move_costs = 0.0
            self.last_moves[task.key] = TaskMove(task, giver, taker)
            moves.append(self.last_moves[task.key])
        return moves

    def _queues(
        self, workers: Collection[WorkerState], under_way: Collection[TaskState]
    ) -> tuple[Counter[WorkerState], dict[WorkerState, list[TaskState]]]:
        """How many tasks each worker has, and those that it may yet be asked to give up."""
        lengths: Counter[WorkerState] = Counter()
        movable = defaultdict(list)
        for worker in workers:
            for task in worker.processing:
                if task.key not in self.unfinished:
                    continue
                move = self.last_moves.get(task.key)
                is_moving = task in under_way
                has_refused = move is not None and move.giver is worker
                lengths[move.taker if move and is_moving else worker] += 1
                if not (is_moving or has_refused):
                    movable[worker].append(task)
        return lengths, movable

    def _delay(self, scheduler: Scheduler, task: TaskState, taker: WorkerState) -> float:
        """The seconds that it takes to get the task's input to the taker."""
        seconds_per_byte = max(self.seconds_per_byte, 1 / scheduler.bandwidth)
        return scheduler.get_comm_cost(task, taker) + self.sizes.get(task.key, 0) * seconds_per_byte

    def _best_pace(self, worker: WorkerState) -> float:
        """Seconds for each task, if those that it is running were about to finish."""
        return self.busy[worker.address] / (self.done[worker.address] + worker.nthreads)

    def _worst_paces(
        self, workers: Collection[WorkerState], best: Mapping[WorkerState, float]
    ) -> dict[WorkerState, float]:
        """Seconds for each task, if those that it is running had only begun."""
        known = {worker: self.busy[worker] / done for worker, done in self.done.items()}
        usual = median_low(known.values() or best.values() or [0.0])
        paces = {}
        for worker in workers:
            address = worker.address
            if address not in self.excluded:
                guess = max(usual * self.slowness.get(address, 1), self.busy[address])
                paces[worker] = known.get(address, guess)
        return paces
