"""The files that a rule file references: schemas, lookup tables and Python checks."""

import hashlib
import json
from pathlib import Path
from typing import Any

from streamdq.core.errors import ConfigError
from streamdq.infra.files import read_bytes, read_through_snapshot

MAX_FILE_BYTES = 256_000_000


class ReferencedFiles:
    """Records the digest of each file read, so the fingerprint covers exactly the bytes that built the rules."""

    def __init__(self) -> None:
        self.digests: dict[Path, bytes] = {}

    def read(self, path: Path) -> bytes:
        try:
            content = read_through_snapshot(path, lambda: _read_regular_file(path))
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None
        self.digests[path.absolute()] = hashlib.sha256(content).digest()
        return content

    def compute_fingerprint(self, rule_file_data: Any, base_directory: Path, *, ignores_swaps: bool) -> str:
        """Hash `rule_file_data` and the content of the files read. `base_directory` does not affect the result.

        If `ignores_swaps` is true, neither does which of the files has which content.
        """
        base_directory = base_directory.absolute()
        paths = sorted(self.digests, key=lambda path: (path.is_relative_to(base_directory), path))
        digests = sorted(self.digests.values()) if ignores_swaps else map(self.digests.__getitem__, paths)
        serialized_settings = json.dumps(rule_file_data, sort_keys=True, default=str).encode()
        return hashlib.sha256(serialized_settings + b"".join(digests)).hexdigest()[:16]

    def compute_input_digest(self, rule_file_data: Any) -> bytes:
        """Unlike the fingerprint, cover the order of keys, which can decide a type, and the path of each file."""
        return hashlib.sha256(repr((rule_file_data, self.digests)).encode()).digest()


def _read_regular_file(path: Path) -> bytes:
    if not path.is_file():  # a pipe or a device might never end
        raise ConfigError(f"there is no file {path}")
    return read_bytes(path, MAX_FILE_BYTES)
