"""The progress bar of long commands."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[..., None]]:
    """Yield `update(completed, total, label=None)`. The bar is drawn only if stderr is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    is_disabled = not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, disable=is_disabled) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total, label=None: bar.update(task, completed=completed, total=total, description=label)
