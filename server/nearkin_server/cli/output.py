"""Printing results as tables or JSON. Users' text is never taken for markup or terminal codes.

rich is slow to import, so it is loaded only once there is a table or a progress bar to draw.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from itertools import chain, islice
from typing import Any, TypeVar

import orjson

T = TypeVar("T")
Advance = Callable[[int], None]

# More rows are printed with tabs between their cells: laying them out would take too long.
_TABLE_ROWS = 500
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}


def printable(text: str) -> str:
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, datetime):
        return _json(value).strip('"')
    if isinstance(value, dict):
        return printable(_json(value))
    return "" if value is None else printable(str(value))


def _json(value: object) -> str:
    return orjson.dumps(value, lambda array: array.tolist(), orjson.OPT_UTC_Z).decode()


class Output:
    """Where a command prints: results for a person or as JSON, and progress beside them."""

    def __init__(self, json: bool) -> None:
        self.json = json

    def say(self, line: str) -> None:
        """Tell a person something, beside the result."""
        print(printable(line), file=sys.stderr if self.json else sys.stdout, flush=True)

    def result(self, value: Mapping[str, Any], *lines: str) -> None:
        """Print a value as JSON, or else lines that tell of it."""
        if self.json:
            print(_json(value))
            return
        for line in lines:
            self.say(line)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> None:
        """Print rows, which in JSON are a list of objects."""
        rows = iter(rows)
        first = list(islice(rows, _TABLE_ROWS + 1))
        if self.json:
            sys.stdout.write("[")
            for number, row in enumerate(chain(first, rows)):
                separator = ",\n" if number else ""
                sys.stdout.write(separator + _json(dict(zip(header, row, strict=True))))
            print("]")
        elif len(first) > _TABLE_ROWS:
            for row in chain([header], first, rows):
                print(*map(_cell, row), sep="\t")
        else:
            _draw_table(header, first, title)

    def working(self, what: str, total: int | None = None) -> AbstractContextManager[Advance]:
        """Show a progress bar on a terminal; the function that this gives moves it on."""
        if not sys.stderr.isatty():
            return nullcontext(lambda done: None)
        return _progress_bar(what, total)

    def track(
        self, what: str, pages: Iterable[T], size: Callable[[T], int], total: int | None = None
    ) -> Iterator[T]:
        with self.working(what, total) as advance:
            for page in pages:
                yield page
                advance(size(page))


def _draw_table(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(title=printable(title) or None, title_justify="left", min_width=len(title))
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console(width=None if sys.stdout.isatty() else 10_000, **_PLAIN).print(table)


@contextmanager
def _progress_bar(what: str, total: int | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    console = Console(stderr=True, **_PLAIN)
    with Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task(what, total=total)
        yield lambda done: progress.advance(task, done)
