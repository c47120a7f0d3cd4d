"""Writes a command's output files atomically, and never over an input."""

import gzip
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

from streamdq.core.errors import StreamdqError


def validate_output_paths(output_paths: Iterable[Path | None], input_paths: Iterable[Path | None]) -> None:
    """Raises if an output is also an input or another output. Compares inodes, to detect links and `< FILE`."""
    roles_by_file_id = {_get_file_id(path): "an input" for path in (*input_paths, Path("/dev/stdin")) if path}
    for path in filter(None, output_paths):
        file_id = _get_file_id(path)
        if file_id in roles_by_file_id and not _is_stream(path):
            raise StreamdqError(f"{path} is also {roles_by_file_id[file_id]}; choose another name")
        roles_by_file_id[file_id] = "another output"


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Writes a temporary file and renames it to `path` on success, so that readers never see partial output."""
    is_stream, target_path = _is_stream(path), path.resolve()
    write_path = path if is_stream else target_path.with_name(f".{target_path.name}.{os.getpid()}.part")
    with ExitStack() as stack:
        try:
            file: Any = write_path.open("ab" if is_stream else "xb")
        except OSError as error:
            raise StreamdqError(f"{path}: {error.strerror}") from None
        if not is_stream:
            stack.callback(write_path.unlink, missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.copymode(target_path, write_path)
        with file, gzip.GzipFile(path.name, "wb", 6, file) if path.suffix == ".gz" else file as stream:
            yield cast(IO[bytes], stream)
        if not is_stream:
            write_path.replace(target_path)


def _is_stream(path: Path) -> bool:
    """Whether `path` is a pipe or a device such as /dev/null, which must be written to and not replaced."""
    return path.exists() and not path.is_file()


def _get_file_id(path: Path) -> object:
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()
