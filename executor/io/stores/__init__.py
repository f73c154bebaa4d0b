"""What a commit needs of the place that holds the output folder: a disk, or a URL."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

Write = Callable[[bytes | memoryview], object]


def new_token() -> str:
    return secrets.token_hex(8)


class OutputStore(ABC):
    """An output folder. Names are relative to it, and every failure is an OSError."""

    #: The path or URL. As text it shows no password.
    location: str
    #: Whether every machine must reach the same folder by this location.
    is_global: bool
    #: Seconds for which a run that has ended may still seem to be alive.
    lingering: float

    # Files

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, int | None]:
        """The size of each file, and None for each folder. A missing folder is empty.

        Nothing is looked up by name before a listing has shown it: NFS remembers a failed lookup.
        """

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]:
        """A file's content."""

    @abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Write]:
        """Write a file. When the block ends well, its content would survive a power cut."""

    @abstractmethod
    def move(self, moves: Mapping[str, str]) -> None:
        """Give files new names, replacing any that have them. A missing file changes nothing."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_folder(self, name: str) -> None:
        """Remove a folder of ours and all that is in it, if it is there."""

    def flush(self, folder: str = "") -> None:  # noqa: B027 (optional)
        """Make the folder's list of names survive a power cut."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        folder, _, file = name.rpartition("/")
        try:
            return None if self.list(folder).get(file) is None else b"".join(self.chunks(name))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as write:
            write(content)

    # The folder itself

    def is_missing(self) -> bool:
        """Whether a job would have to make the folder, and so should remove it if it fails."""
        return False

    def remove_if_empty(self) -> None:  # noqa: B027 (optional)
        """Remove the folder that a job has made."""

    @abstractmethod
    def inputs(self, patterns: Sequence[str], chosen: Callable[[str], bool]) -> Iterator[str]:
        """The files of the patterns that lie in the folder under a chosen name, by any path."""

    # Keeping runs and their workers apart

    @abstractmethod
    def hold(self, name: str) -> Callable[[], None]:
        """Make a file that shows this process to be alive, until the returned function is called.

        This makes the output folder too.
        """

    @abstractmethod
    def is_held(self, name: str) -> bool:
        """Whether the process that made the file is alive, or may be."""

    @abstractmethod
    def create_staging(self, staging: str) -> None:
        """Make the folder, with one file `disk-NAME`, however many try at once."""

    @abstractmethod
    def take_over(self, staging: str, turn: str) -> str:
        """The folder that files now pass through on their way in and out of the output."""

    @abstractmethod
    def set_aside(self, name: str, target: str) -> None:
        """Take a file out of the output, unless the target's folder has been taken over."""
