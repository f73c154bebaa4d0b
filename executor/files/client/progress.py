"""Progress by phase, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: progress(phase, done, total)
Progress = Callable[[str, int, int], None]


@contextmanager
def progress_bars() -> Iterator[Progress]:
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
    phases: dict[str, Any] = {}
    console = Console(stderr=True)
    with rich.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:

        def show(phase: str, done: int, total: int) -> None:
            if phase not in phases:
                phases[phase] = bars.add_task(phase)
            bars.update(phases[phase], completed=done, total=total)

        yield show
