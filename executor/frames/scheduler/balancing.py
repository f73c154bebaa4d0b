"""Which worker runs each output: a first share by size, and then moves by measured pace.

A split's rows stay where they were made until an output fetches them, so any worker may take any
output that has not begun. That is how a slow worker is relieved, and how a new one gets work. As in
Dask's work stealing, a task moves from a *victim* to a *thief*. A *pace* is seconds for each task.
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
#: A worker counts as at most this many times slower, so in a long shuffle each gets a trial.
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
    victim: WorkerState
    thief: WorkerState


@dataclass
class Progress:
    """The splits or the outputs of a shuffle, and how quickly each worker gets through them."""

    unfinished: set[Key]
    #: A task moves only if it would then be done this many times sooner.
    margin: float
    #: The seconds that the first move costs the shuffle.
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
        counts = self.done.items()
        usual_pace = median_low(self.busy[worker] / done for worker, done in counts)
        usual_size = median_low(self.done_bytes[worker] / done for worker, done in counts)
        slow = {}
        for worker, done in counts:
            tasks = max(done, self.done_bytes[worker] / max(usual_size, 1))  # large ones count more
            expected = max(usual_pace * tasks, 0.001)
            if self.busy[worker] > max(patience * expected, expected + LEAST_DELAY):
                slow[worker] = min(self.busy[worker] / expected, SLOWEST)
        return slow

    def moves(
        self,
        scheduler: Scheduler,
        in_flight: Collection[TaskState],
        allowed: Callable[[TaskState], Collection[str]],
    ) -> list[TaskMove]:
        """Give the last tasks of whoever would finish last to whoever would finish them first.

        A move wastes what the victim has prefetched, so noise must cause none. A victim is taken
        at its best pace and a thief at its worst, and a thief must be nearly idle or far quicker.
        """
        lengths, movable = self._queues(scheduler.running, in_flight)
        best = {worker: self._best_pace(worker) for worker in movable}
        worst = self._worst_paces(scheduler.running, best)
        nearly_idle = {worker for worker in worst if lengths[worker] <= worker.nthreads}

        def would_finish(thief: WorkerState) -> float:
            return max(lengths[thief] + 1, thief.nthreads) * worst[thief]

        def may_steal(thief: WorkerState, victim: WorkerState) -> bool:
            is_far_quicker = best[victim] > FAR_QUICKER * worst[thief]
            has_shown_it = self.busy[victim.address] > 2 * LEAST_DELAY
            is_ready = thief in nearly_idle or (is_far_quicker and has_shown_it)
            return is_ready and thief is not victim

        moves = []
        while movable and worst:
            victim = max(movable, key=lambda worker: lengths[worker] * best[worker])
            victim_finishes = lengths[victim] * best[victim]
            limit = victim_finishes / self.margin - LEAST_GAIN - self.first_move_costs
            if min(map(would_finish, worst)) >= limit:
                break
            tasks = movable.pop(victim)
            tasks.sort(key=graph.priority)  # quick when they are sorted already
            task = tasks.pop()
            addresses = allowed(task)
            thieves = [one for one in worst if one.address in addresses and may_steal(one, victim)]
            thief = min(thieves, key=would_finish, default=None)
            if thief is None or would_finish(thief) + self._delay(scheduler, task, thief) >= limit:
                continue  # this victim keeps all its tasks
            if tasks:
                movable[victim] = tasks
            lengths[victim] -= 1
            lengths[thief] += 1
            self.first_move_costs = 0.0
            self.last_moves[task.key] = TaskMove(task, victim, thief)
            moves.append(self.last_moves[task.key])
        return moves

    def _queues(
        self, workers: Collection[WorkerState], in_flight: Collection[TaskState]
    ) -> tuple[Counter[WorkerState], dict[WorkerState, list[TaskState]]]:
        """How many tasks each worker has, and those that it may yet be asked to give up."""
        lengths: Counter[WorkerState] = Counter()
        movable = defaultdict(list)
        for worker in workers:
            for task in worker.processing:
                if task.key not in self.unfinished:
                    continue
                move = self.last_moves.get(task.key)
                is_moving = task in in_flight
                has_refused = move is not None and move.victim is worker
                lengths[move.thief if move and is_moving else worker] += 1
                if not (is_moving or has_refused):
                    movable[worker].append(task)
        return lengths, movable

    def _delay(self, scheduler: Scheduler, task: TaskState, thief: WorkerState) -> float:
        """The seconds that it takes to get the task's input to the thief."""
        seconds_per_byte = max(self.seconds_per_byte, 1 / scheduler.bandwidth)
        return scheduler.get_comm_cost(task, thief) + self.sizes.get(task.key, 0) * seconds_per_byte

    def _best_pace(self, worker: WorkerState) -> float:
        """As if the tasks that it is running were about to finish."""
        return self.busy[worker.address] / (self.done[worker.address] + worker.nthreads)

    def _worst_paces(
        self, workers: Collection[WorkerState], best: Mapping[WorkerState, float]
    ) -> dict[WorkerState, float]:
        """As if the tasks that each is running had only begun."""
        known = {worker: self.busy[worker] / done for worker, done in self.done.items()}
        usual = median_low(known.values() or best.values() or [0.0])
        paces = {}
        for worker in workers:
            address = worker.address
            if address not in self.excluded:
                guess = max(usual * self.slowness.get(address, 1), self.busy[address])
                paces[worker] = known.get(address, guess)
        return paces
