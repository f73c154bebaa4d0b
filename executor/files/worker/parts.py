"""Write a server's results to its parts of the output."""

from contextlib import ExitStack, suppress
from typing import BinaryIO

from executor.errors import ServerLost
from executor.exchange.duties import Function, as_section
from executor.files.worker.node import Node
from executor.io.output import OutputFolder


class Parts:
    """A part stays open from its function's first wave to its last."""

    def __init__(self, folder: OutputFolder) -> None:
        self._folder = folder
        self._open: dict[Function, tuple[BinaryIO, ExitStack]] = {}

    def write(self, node: Node, function: Function, wave: int) -> None:
        if wave == 0:
            stack = ExitStack()
            file = stack.enter_context(self._folder.part(*as_section(function)[:2]))
        else:
            file, stack = self._open.pop(function)
        with stack:
            node.write(function, wave, file.write)
            if wave + 1 < node.shape.waves:
                self._open[function] = file, stack.pop_all()

    def abandon(self) -> None:
        """As if writing had failed, so that half a part never counts."""
        while self._open:
            _, (_, stack) = self._open.popitem()
            with suppress(Exception), stack:
                raise ServerLost("", "left the run")
