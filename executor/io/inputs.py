"""The input as the client knows it, before it is cut into batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from design import InputError, Plan
from executor.errors import RunFailed
from executor.io.listing import Listing, list_files, local_files, merge
from executor.io.readers import FileReader
from executor.io.source import Source


class Intake(ABC):
    #: What each worker should look for on its own disk.
    patterns: Sequence[str] = ()
    #: The packages whose versions decide the bytes of a block.
    packages: Sequence[str] = ()
    #: Whether the source's size is in real bytes.
    sized = True

    @abstractmethod
    def source(
        self, plan: Plan, copies: Mapping[str, Listing], name: Callable[[str], str]
    ) -> Source:
        """The batches, given what each server found. `name` names a server's worker."""

    def most_rounds(self, plan: Plan) -> int | None:
        """The most rounds that the input is worth cutting into, or None for no limit."""
        return None

    def check_here(self) -> None:  # noqa: B027 (optional)
        """Raise InputError for what is plainly wrong, given that the workers will be local."""


class Files(Intake):
    """The input is whatever the client or any worker finds, so none needs to hold all of it."""

    def __init__(self, patterns: Sequence[str], reader: FileReader) -> None:
        self.patterns, self.reader = patterns, reader
        self._here = list_files(patterns)

    def paths_here(self) -> Iterator[str]:
        return iter(local_files(self.patterns))

    def check_here(self) -> None:
        self.sizes()

    def cut(self, plan: Plan, *copies: Listing) -> Source:
        return Source.cut(self.reader, self.sizes(*copies), plan)

    def sizes(self, *copies: Listing) -> dict[str, int]:
        sizes = merge(self.patterns, [self._here, *copies])
        for path, size in sizes.items():
            self.reader.check_size(path, size)
        return sizes

    def source(
        self, plan: Plan, copies: Mapping[str, Listing], name: Callable[[str], str]
    ) -> Source:
        source = self.cut(plan, *copies.values())
        held = {
            server: {path: size for found in listing for path, size in found.items()}
            for server, listing in copies.items()
        }
        for number, batch in enumerate(plan.batches):
            for piece in self.reader.needed(source.batches[number]):
                for server in batch.mappers:
                    if piece.name not in held[server]:
                        raise InputError(
                            f"{name(server)} cannot read {piece.name}, which it must map in batch "
                            f"{number}; `python -m executor files` lists what each server needs"
                        )
                    if held[server][piece.name] != piece.size:
                        told = ", ".join(
                            f"{own[piece.name]} bytes on {name(holder)}"
                            for holder, own in held.items()
                            if piece.name in own
                        )
                        raise RunFailed(
                            f"replicas of batch {number} disagree: {piece.name} has {told}"
                        )
        return source
