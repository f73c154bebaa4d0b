"""What a job is: a function from blocks to values, and one from values to results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from executor.io.jsonlines import json_line
from executor.io.source import Chunk
from executor.io.tables import CSV, Row


class StoredValue(Protocol):
    """The bytes that one block gave one function. They may be on disk: slice to read."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> memoryview: ...


class Block:
    """Consecutive whole records of the input, as `BlockJob.map` receives them.

    `data` is a `str` of lines that each end in "\\n", or a `memoryview` if the job has a
    `record_size`. `functions` is N. This server needs only the values of `wanted`. In a plan of
    sums, `job` is the number of the job that the block belongs to.
    """

    def __init__(
        self,
        data: Any,
        functions: int,
        wanted: frozenset[int],
        locate: Callable[[int | None], str] = lambda line: "a block",
        job: int = 0,
    ) -> None:
        self.data = data
        self.functions = functions
        self.wanted = wanted
        self.job = job
        self._locate = locate
        self._rows: Callable[[], Iterator[tuple[int, Row]]] | None = None
        self._watch: Callable[[int], None] = lambda line: None
        self._line: int | None = None
        #: What the mapper gave, encoded, if the block's values no longer show it.
        self._uncombined: bytes | None = None

    @classmethod
    def of(
        cls,
        chunk: Chunk,
        functions: int,
        wanted: frozenset[int],
        job: int = 0,
        watch: Callable[[int], None] = lambda line: None,
    ) -> "Block":
        """`watch` is given the number of each line before the job is."""
        block = cls(chunk.data, functions, wanted, chunk.locate, job)
        block._rows = chunk.rows
        block._watch = watch
        return block

    def lines(self) -> Iterator[str]:
        """The lines without their ends. An error in the loop is reported with its line."""
        for number, line in enumerate(self.data.split("\n")[:-1]):
            self._watch(number)
            self._line = number
            yield line
        self._line = None

    def rows(self) -> Iterator[Row]:
        """The rows, if the job's `input_format` is CSV. Each is a dict from column name to text."""
        if self._rows is None:
            raise TypeError('a block has rows only if the job\'s input_format is "csv"')
        for number, row in self._rows():
            self._watch(number)
            self._line = number
            yield row
        self._line = None

    def __str__(self) -> str:
        return self._locate(self._line)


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
    #: the values that they need, and compare only their input.
    deterministic: bool = False
    #: Whether the results may depend on the order of the values.
    _ordered: bool = True

    @abstractmethod
    def map(self, block: Block) -> Mapping[int, Any]:
        """Each function's value, as bytes or a contiguous array. One left out is empty."""

    @abstractmethod
    def reduce(self, values: Sequence[StoredValue]) -> Iterable[Any]:
        """The results of one function, from its non-empty values in input order."""

    def format(self, result: Any) -> Any:
        """The bytes that stand for one result in an output file: by default a line of JSON."""
        return json_line(result)

    def combine(self, values: Sequence[memoryview]) -> Any:
        """One value that stands for several of one function. Only a plan of sums needs it."""
        raise NotImplementedError

    def sample(self, block: Block) -> Any:
        """A small summary of records taken evenly from one server's share of the input."""
        return None

    def prepare(self, samples: Sequence[Any], functions: int) -> "BlockJob":
        """The job to run, given every server's summary."""
        return self

    def _section(self, value: memoryview, function: int, low: float, high: float) -> Any:
        """The records of a value whose keys lie between these shares of the function's range.

        Reducing the sections in turn must give the function's results. A job that can do this is
        reduced while its last keys still travel, and a lost server's function is shared out.
        """
        raise NotImplementedError

    def _has(self, method: str) -> bool:
        """Whether the job defines `combine` or `_section`."""
        return getattr(type(self), method) is not getattr(BlockJob, method)
