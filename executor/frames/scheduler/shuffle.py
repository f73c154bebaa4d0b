"""One shuffle on the scheduler: its attempts, its outputs, and what Dask must do again.

Each run of a barrier is an *attempt*. The splits and their rows outlast it, so a lost worker costs
only the splits that it held and a new attempt.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState
from msgspec import msgpack

from executor.frames import protocol
from executor.frames.protocol import NAME, MissingWorker, OutputsMoved, ShuffleOutcome, ShuffleSpec
from executor.frames.scheduler import graph
from executor.frames.scheduler.balancing import Progress, TaskMove, share_out
from executor.frames.scheduler.holders import RowHolders
from executor.frames.scheduler.pins import Pins

#: Attempts that may fail while all their workers live.
MOST_FAILURES = 4
#: An output moves to another worker if it would be done this many times sooner there.
MARGIN = 1.25
#: A key in a barrier's metadata, which lasts for as long as Dask knows the task.
DIGEST = f"{NAME}-digest"


@dataclass(eq=False)
class ShuffleAttempt:
    number: int
    barrier: Key
    #: The workers without which it cannot go on.
    holders: set[str]
    is_planned: bool
    #: The barrier and the outputs, until each is done. The report is sent when none is left.
    unfinished: set[Key]
    #: Set once the outputs have their workers.
    outputs: Progress | None = None


class Shuffle:
    def __init__(self, scheduler: Scheduler, pins: Pins, spec: ShuffleSpec) -> None:
        self._scheduler = scheduler
        self._pins = pins
        self.spec = spec
        self.holders = RowHolders(scheduler, spec.token)
        self.outcome = ShuffleOutcome(spec.token)
        #: Queries that differ in what they fuse share a shuffle's rows, but not its barrier.
        self.barriers: set[Key] = set()
        #: By their barriers.
        self.attempts: dict[Key, ShuffleAttempt] = {}
        #: Once Dask needs no barrier, the results that clients still wait for.
        self.awaited: set[Key] = set()
        self._splits = Progress(set(), spec.patience)
        if spec.plan:  # a replica that is moved is skipped, which ends the plan
            self._splits.first_move_costs = spec.plan.seconds_saved
        self._failures = 0
        #: Why an attempt was given up. No plan is tried after that.
        self._why_no_plan: str | None = None
        self._fetched: Counter[str] = Counter()
        self._began = time.monotonic()

    def add_barrier(self, barrier: TaskState) -> None:
        if barrier.key not in self.barriers:
            self.barriers.add(barrier.key)
            self._splits.unfinished.update(split.key for split in barrier.waiting_on or ())

    def phases(self) -> Iterator[Progress]:
        """The splits and each attempt's outputs, if they are under way."""
        if self._splits.unfinished:
            yield self._splits
        for attempt in self.attempts.values():
            if attempt.outputs and attempt.outputs.unfinished:
                yield attempt.outputs

    # Attempts

    def begin_attempt(
        self, request: protocol.BeginBarrier, silent: Collection[str]
    ) -> protocol.Begun | None:
        """The rows on `silent` workers cannot be had for now."""
        barrier = self._scheduler.tasks[request.key]
        self._end_attempt(barrier.key)
        holder_of = {key: self.holders.holder(worker) for key, worker in request.splits.items()}
        usable = self.holders.names.keys() - silent
        lost = [key for key, holder in holder_of.items() if holder not in usable]
        if lost:
            self.redo(lost, [barrier.key])
            return None
        self.holders.keep(request.splits)
        self._undo_if_changed(barrier, request.digest)
        why_no_plan = self._why_no_plan
        if request.planned and not self._pins.allowed(barrier).issuperset(request.planned):
            why_no_plan = "its outputs could not run on the plan's workers"
        attempt = ShuffleAttempt(
            number=time.monotonic_ns(),  # no other attempt has had it, even of an earlier plugin
            barrier=barrier.key,
            holders=set(holder_of.values()),
            is_planned=bool(request.planned) and not why_no_plan,
            unfinished={task.key for task in (barrier, *(barrier.waiters or ()))},
        )
        self.attempts[barrier.key] = attempt
        return protocol.Begun(attempt.number, self.holders.new_holders, why_no_plan)

    def stop_waiting_for(self, task: TaskState) -> bool:
        """Some task is done, has failed or has been released. True if the shuffle may now end."""
        is_needed = graph.is_needed(task)
        if task.key in self.barriers and not is_needed:
            self._end_attempt(task.key)
            return True
        if task.key in self.awaited and (task.state == "memory" or not is_needed):
            self.awaited.remove(task.key)
            return not self.awaited
        return False

    def _end_attempt(self, barrier: Key) -> None:
        if attempt := self.attempts.pop(barrier, None):
            self.holders.tell_all(protocol.Ended(attempt.number))

    def _undo_if_changed(self, barrier: TaskState, digest: int) -> None:
        """An input that is computed again may give other rows.

        Old outputs would then repeat some rows and lack others, so they go, with all that was made
        of them.
        """
        before = graph.metadata(barrier).get(DIGEST, digest)
        graph.metadata(barrier)[DIGEST] = digest
        if before != digest:
            graph.release(self._scheduler, graph.descendants(barrier.dependents))

    # Outputs

    def assign_outputs(self, request: protocol.AssignOutputs) -> protocol.Assigned | None:
        attempt = self.attempts.get(request.key)
        if attempt is None or attempt.number != request.attempt:
            return None
        pins = self._pins
        barrier = self._scheduler.tasks[request.key]
        outputs = graph.waiting_for(barrier, len(request.sizes))
        allowed = pins.allowed(barrier) or attempt.holders
        candidates = self._candidates(allowed, request.planned)
        self._splits.done_bytes.update(request.split_bytes)
        slowness = self._splits.slow_workers(self.spec.patience)

        # An output that another shuffle or an earlier attempt has pinned stays where it is.
        unpinned = [task for task in outputs if pins.where(task) not in allowed]
        worker_of = dict(enumerate(request.planned or ()))
        if unpinned and not worker_of:
            numbers = map(graph.partition_number, unpinned)
            sizes = {number: request.sizes[number] for number in numbers}
            worker_of = share_out(sizes, self._without_slow(candidates, slowness))
        for task in unpinned:
            pins.pin(task, [worker_of[graph.partition_number(task)]])

        # Rows that a plan has delivered are sent again only to get round a real straggler.
        is_patient = attempt.is_planned or math.isinf(self.spec.patience)
        attempt.outputs = Progress(
            unfinished={task.key for task in outputs},
            margin=self.spec.patience if is_patient else MARGIN,
            sizes={task.key: request.sizes[graph.partition_number(task)] for task in outputs},
            seconds_per_byte=request.seconds_per_byte,
            excluded=allowed - graph.addresses(candidates),
            slowness=slowness,
        )
        outputs_of = defaultdict(list)
        for task in sorted(outputs, key=graph.priority):
            outputs_of[pins.where(task) or ""].append(graph.partition_number(task))
        memory = max(worker.memory_limit or math.inf for worker in candidates)
        return protocol.Assigned(dict(outputs_of), memory)

    def balance(self, seconds: float) -> None:
        """Move splits and outputs to quicker workers. `seconds` have passed since the last time.

        Dask's work stealing makes the moves, and so none is of a task that has begun.
        """
        stealing = self._scheduler.extensions.get("stealing")
        for progress in self.phases():
            progress.add_time(self._scheduler.running, seconds)
            if stealing is None:  # the user has turned it off
                continue
            moves = progress.moves(self._scheduler, stealing.in_flight, self._pins.allowed)
            for move in moves:
                self._pins.pin(move.task, [move.thief.address])
                stealing.move_task_request(move.task, move.victim, move.thief)
            for attempt in self.attempts.values():
                if attempt.outputs is progress:
                    self._tell_of_moves(attempt.number, moves)

    def _candidates(
        self, allowed: Collection[str], planned: Sequence[str] | None
    ) -> list[WorkerState]:
        """The workers that may have outputs, rotated so that small shuffles use different ones."""
        workers = [self._scheduler.workers[address] for address in sorted(allowed)]
        wanted = set(planned or self.spec.fast)
        named = [worker for worker in workers if wanted & {worker.address, str(worker.name)}]
        candidates = named or workers
        if self.spec.outputs >= len(candidates):
            return candidates
        first = int(self.spec.token, 16) % len(candidates)
        return candidates[first:] + candidates[:first]

    def _without_slow(
        self, workers: Sequence[WorkerState], slowness: Mapping[str, float]
    ) -> Sequence[WorkerState]:
        quick = [worker for worker in workers if worker.address not in slowness]
        if not quick:
            return workers
        for worker in workers:
            if worker.address in slowness:
                self.note_passed_over(worker.address, "was slow")
        return quick

    def _tell_of_moves(self, attempt: int, moves: Sequence[TaskMove]) -> None:
        """So that each worker prefetches the outputs that it has now."""
        changes: dict[str, OutputsMoved] = defaultdict(lambda: OutputsMoved(attempt))
        for move in reversed(moves):
            changes[move.victim.address].removed.append(graph.partition_number(move.task))
            changes[move.thief.address].added.append(graph.partition_number(move.task))
        for worker, change in changes.items():
            self.holders.tell(worker, change)

    # Losses

    def try_again(self, request: protocol.TryAgain) -> bool:
        for attempt in list(self.attempts.values()):
            if attempt.number == request.attempt:
                self._failures += 1
                if self._failures > MOST_FAILURES:
                    return False
                self._why_no_plan = request.reason
                self.redo(self.holders.held_by(request.worker), [attempt.barrier])
        return True

    def remove_worker(self, address: str) -> None:
        name = self.holders.names.pop(address, None)
        if name is not None and address not in self.holders.new_holders:
            self.outcome.lost.append(MissingWorker(name, address, "left the cluster"))

    def lose_rows(self, address: str, why: str) -> None:
        stopped = [one.barrier for one in self.attempts.values() if address in one.holders]
        if stopped:
            self._why_no_plan = why
        self.redo(self.holders.held_by(address), stopped)

    def note_hand_over(
        self, retired: str, new_holder: str, resumable: Collection[ShuffleAttempt]
    ) -> None:
        """The retired worker's rows have moved. Attempts that are not `resumable` start again."""
        self.holders.note_new_holder(retired, new_holder)
        self.note_passed_over(retired, "was retired")
        self._why_no_plan = f"{retired} was retired"
        for attempt in list(self.attempts.values()):
            if retired not in attempt.holders:
                continue
            if attempt in resumable:
                attempt.holders.remove(retired)
                attempt.holders.add(new_holder)
            else:
                self.redo(barriers=[attempt.barrier])

    def redo(self, splits: Collection[Key] = (), barriers: Collection[Key] = ()) -> None:
        """Have Dask run these again, and any finished splits that are then outdated."""
        for key in barriers:
            self._end_attempt(key)
        self._release([*splits, *barriers])
        for barrier in graph.known(self._scheduler, self.barriers):
            if barrier.state == "waiting":
                self._release([split.key for split in graph.outdated_splits(barrier)])

    def _release(self, keys: Collection[Key]) -> None:
        self.holders.forget(keys)
        graph.release(self._scheduler, graph.known(self._scheduler, keys))

    # The report

    def note_passed_over(self, address: str, reason: str) -> None:
        if worker := self._scheduler.workers.get(address):
            self.outcome.passed_over[address] = MissingWorker(str(worker.name), address, reason)

    def add_to_outcome(self, told: ShuffleOutcome) -> None:
        """An output tells only what it has fetched, and a barrier tells the rest."""
        if told.fetched:
            self._fetched.update(told.fetched)
        else:
            told.lost = self.outcome.lost
            told.passed_over = self.outcome.passed_over
            self.outcome = told

    def note_done(self, key: Key, worker: str) -> None:
        """Some task is done. It may be none of this shuffle's."""
        for progress in self.phases():
            progress.note_done(key, worker)
        for attempt in self.attempts.values():
            if key in attempt.unfinished:
                attempt.unfinished.remove(key)
                if not attempt.unfinished:
                    self._report(attempt)

    def _report(self, attempt: ShuffleAttempt) -> None:
        if progress := attempt.outputs:
            relieved = {move.victim.address for move in progress.last_moves.values()}
            for address in relieved.intersection(progress.slow_workers(self.spec.patience)):
                if address not in self.outcome.passed_over:
                    self.note_passed_over(address, "was slow")
        self.outcome.fetched = dict(self._fetched)
        self._fetched.clear()  # outputs that are lost later get a report of their own
        self.outcome.seconds = time.monotonic() - self._began
        self._scheduler.log_event(NAME, msgpack.encode(self.outcome))
