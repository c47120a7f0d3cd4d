"""Size-limited file reads, and snapshots with which another process repeats them."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

type FileSnapshot = dict[Path | str, bytes]  # a `str` key names content that is derived from several files
_active_snapshot = ContextVar[FileSnapshot | None]("active_snapshot", default=None)


@contextmanager
def use_snapshot(snapshot: FileSnapshot) -> Iterator[FileSnapshot]:
    """In this block, a read returns the content in `snapshot`. Any other content is read and added to it."""
    with _active_snapshot.set(snapshot):
        yield snapshot


def read_through_snapshot(key: Path | str, read_content: Callable[[], bytes]) -> bytes:
    """Call `read_content`, unless the active snapshot has `key`."""
    if (snapshot := _active_snapshot.get()) is None:
        return read_content()
    if key not in snapshot:
        snapshot[key] = read_content()
    return snapshot[key]


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a file or a pipe. Raise `OSError` with a `strerror` if that fails or the content exceeds `max_bytes`."""

    def read_file() -> bytes:
        with path.open("rb") as file:
            return file.read(max_bytes + 1)

    content = read_through_snapshot(path, read_file)
    if len(content) > max_bytes:
        raise OSError(errno.EFBIG, f"larger than the limit of {max_bytes:,} bytes")
    return content
