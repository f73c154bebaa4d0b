"""What the user is told during a run: what it decides, and its progress on a terminal.

The command prints the notices, and a program logs them.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("coded_shuffle")
notice = log.warning

#: progress(phase, done, total)
ShowProgress = Callable[[str, int, int], None]


@contextmanager
def progress_bars() -> Iterator[ShowProgress]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda phase, done, total: None
        return
    from rich import progress as rich  # slow to import, and no script needs it
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description:8}"),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeElapsedColumn(),
    )
    phases: dict[str, rich.TaskID] = {}
    console = Console(stderr=True)
    with rich.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:

        def show(phase: str, done: int, total: int) -> None:
            if phase not in phases:
                phases[phase] = bars.add_task(phase)
            bars.update(phases[phase], completed=done, total=total)

        yield show
