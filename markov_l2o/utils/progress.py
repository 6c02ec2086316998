"""The progress bar, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[str, float], None]
"""Called with the name of a stage and the share of it that is done."""


@contextmanager
def reporting(progress: bool | Report) -> Iterator[Report]:
    """True draws a bar for each stage, False nothing, and a function is called as it is."""
    if progress is not True:
        yield progress or (lambda stage, done: None)
        return
    from rich import console
    from rich import progress as bars

    columns = "{task.description}", bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    display = bars.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False)
    tasks: dict[str, bars.TaskID] = {}

    def report(stage: str, done: float) -> None:
        if stage not in tasks:
            display.start()
            for task in tasks.values():
                display.update(task, completed=1)
            tasks[stage] = display.add_task(stage, total=1)
        display.update(tasks[stage], completed=done)

    try:
        yield report
    finally:
        if tasks:
            display.stop()


def part_of(report: Callable[[float], None], number: int, count: int) -> Callable[[float], None]:
    """The report for one of `count` equal parts of a job."""
    return lambda done: report((number + done) / count)
