"""What a job is: a function from blocks to values, and one from values to results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import TypeVar

from executor.exchange.buffers import Buffer, StoredValue
from executor.io.ranges import InputRecords
from executor.io.tables import CSV, Row
from executor.jobs.values import JobValue, json_line

Record = TypeVar("Record")

#: The even steps in which a `KeyedJob` cuts each function's keys.
KEY_STEPS = 60


class Block:
    """Consecutive whole records of the input, as `BlockJob.map` receives them.

    `data` is a `str` of lines that each end in "\\n", or a `memoryview` if the job has a
    `record_size`. `functions` is N. This server needs only the values of `wanted`. In a plan of
    sums, `job` is the number of the job that the block belongs to.
    """

    def __init__(
        self, data: JobValue, functions: int, wanted: frozenset[int], job: int = 0
    ) -> None:
        self.data = data
        self.functions = functions
        self.wanted = wanted
        self.job = job
        self._records: InputRecords | None = None
        #: The number of the line that the job is at, or None if it works on the whole block.
        self._line: int | None = None
        self._on_line: Callable[[int | None], None] = lambda line: None
        #: What the mapper gave, encoded, if the block's values no longer show it.
        self._uncombined: bytes | None = None

    @classmethod
    def of(
        cls,
        records: InputRecords,
        functions: int,
        wanted: frozenset[int],
        job: int = 0,
        on_line: Callable[[int | None], None] = lambda line: None,
    ) -> "Block":
        """`on_line` is told of each line before the job is, and given None before and after all."""
        block = cls(records.data, functions, wanted, job)
        block._records = records
        block._on_line = on_line
        return block

    def lines(self) -> Iterator[str]:
        """The lines without their ends. An error in the loop is reported with its line."""
        return self._followed(enumerate(self.data.split("\n")[:-1]))

    def rows(self) -> Iterator[Row]:
        """The rows, if the job's `input_format` is CSV. Each is a dict from column name to text."""
        if self._records is None or not self._records.has_rows:
            raise TypeError('a block has rows only if the job\'s input_format is "csv"')
        return self._followed(self._records.rows())

    def _followed(self, numbered: Iterable[tuple[int, Record]]) -> Iterator[Record]:
        for number, record in numbered:
            self._on_line(number)
            self._line = number
            yield record
        self._on_line(None)
        self._line = None

    def __str__(self) -> str:
        return self._records.locate(self._line) if self._records else "a block"


class BlockJob(ABC):
    """A job that handles a block of records at a time, so numpy can do the work.

    Several servers map each block, and XOR decoding needs them all to give the same bytes.
    """

    #: Bytes in a binary record, or None for lines of text.
    record_size: int | None = None
    #: "csv" or a `CSV`, for a job that takes `Block.rows`.
    input_format: str | CSV | None = None
    #: About how much input `sample` should see, over all servers. With 0 it is not called.
    sample_bytes: int = 0
    #: A promise that `map` gives the same values for the same block. Replicas then compute only
    #: the values that they need, and each of a worker's threads may run a copy of the job.
    deterministic: bool = False
    #: Whether the results may depend on the order of the values.
    _ordered: bool = True

    @abstractmethod
    def map(self, block: Block) -> Mapping[int, Buffer]:
        """Each function's value. One left out is empty."""

    @abstractmethod
    def reduce(self, values: Sequence[StoredValue]) -> Iterable[JobValue]:
        """The results of one function, from its non-empty values in input order."""

    def format(self, result: JobValue) -> Buffer:
        """The bytes that stand for one result in an output file: by default a line of JSON."""
        return json_line(result)

    def combine(self, values: Sequence[memoryview]) -> Buffer:
        """One value that stands for several of one function. Only a plan of sums needs it."""
        raise NotImplementedError

    def sample(self, block: Block) -> JobValue:
        """A small summary of records taken evenly from one server's share of the input."""
        return None

    def prepare(self, samples: Sequence[JobValue], functions: int) -> "BlockJob":
        """The job to run, given every server's summary."""
        return self

    def _key_range(self, value: memoryview, function: int, low: float, high: float) -> Buffer:
        """The records of a value whose keys lie between these shares of the function's range.

        Reducing the key ranges in turn must give the function's results. A job that can do this is
        reduced while its last keys still travel, and a lost server's function is shared out.
        """
        raise NotImplementedError

    def _can_cut(self) -> bool:
        return type(self)._key_range is not BlockJob._key_range

    def _can_combine(self) -> bool:
        return type(self).combine is not BlockJob.combine


class KeyedJob(BlockJob):
    """A job whose results come in the order of their keys, so that it can be cut in key ranges.

    It takes a sample only when a lost server's function is shared out.
    """

    #: For each function, the keys that cut its range in even steps.
    _cuts: Mapping[int, Sequence[JobValue]] = {}

    @abstractmethod
    def _keys(self, value: memoryview) -> list[JobValue]:
        """The value's keys, in a form that sorts as the results do."""

    @abstractmethod
    def _select(self, value: memoryview, is_kept: Callable[[JobValue], bool]) -> bytes:
        """The value of just some of its keys."""

    def sample(self, block: Block) -> dict[int, list[JobValue]]:
        summary = {}
        for function, value in self.map(block).items():
            summary[function] = _even_steps(self._keys(memoryview(bytes(value))))
        return summary

    def prepare(self, samples: Sequence[JobValue], functions: int) -> BlockJob:
        cuts = {}
        for function in range(functions):
            keys: list[JobValue] = []
            for summary in samples:
                keys += summary.get(function, ())
            cuts[function] = _even_steps(keys)
        job = copy(self)
        job._cuts = cuts
        return job

    def _key_range(self, value: memoryview, function: int, low: float, high: float) -> Buffer:
        cuts = self._cuts.get(function)
        if not cuts:  # the first key range gets every key
            return b"" if low else value

        def is_kept(key: JobValue) -> bool:
            if low > 0 and key < cuts[round(low * KEY_STEPS)]:
                return False
            return high >= 1 or bool(key < cuts[round(high * KEY_STEPS)])

        return self._select(value, is_kept)

    def _can_cut(self) -> bool:
        """Only our own: a user's subclass may have other values, or reduce its keys together."""
        return type(self).__module__.startswith(f"{__package__}.")


def _even_steps(keys: list[JobValue]) -> list[JobValue]:
    if not keys:
        return []
    keys.sort()
    return [keys[len(keys) * step // KEY_STEPS] for step in range(KEY_STEPS)]
