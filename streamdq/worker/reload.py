"""Reloads a running gate's rules when its files change."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from streamdq.config.topology import Topology, reload_rules
from streamdq.core.errors import StreamdqError
from streamdq.infra import metrics
from streamdq.infra.connections import Connections

log = logging.getLogger(__name__)
_DEBOUNCE_SECONDS = 1  # files must be unchanged for this long, so that a partly written file is not loaded
_RETRY_INTERVAL_SECONDS = 10  # the fix for a failed reload may be in a file that the active rules do not refer to
type _FileSignatures = list[tuple[int, ...] | None]


class Reloader:
    """`apply_topology` activates a topology with new rules, or raises `StreamdqError`."""

    def __init__(
        self, topology: Topology, connections: Connections, apply_topology: Callable[[Topology], None]
    ) -> None:
        self._topology, self._connections, self._apply_topology = topology, connections, apply_topology
        self._gate = topology.settings.gate
        self._last_attempt_signatures: _FileSignatures | None = None
        self._last_error: str | None = None
        self._retry_at = 0.0
        self._initial_contents = {path: _read_content(path) for path in (topology.path, *topology.settings.notify)}
        self._initial_contents |= {key: value for key, value in topology.startup_files.items() if isinstance(key, Path)}
        self._outdated_paths: list[Path] = []
        self._publish_metrics()

    def check_for_changes(self) -> None:
        """Block during the debounce interval and the reload."""
        signatures = self._get_file_signatures()
        if signatures == self._last_attempt_signatures and not (self._last_error and time.monotonic() > self._retry_at):
            return
        time.sleep(_DEBOUNCE_SECONDS)
        if self._get_file_signatures() == signatures:
            self._last_attempt_signatures = signatures
            self._check_restart_required()
            self._reload_rules()
            self._publish_metrics()

    def _get_file_signatures(self) -> _FileSignatures:
        return list(map(_get_file_signature, [*self._topology.rules.files, *self._initial_contents]))

    def _reload_rules(self) -> None:
        old_fingerprint = self._topology.rules.fingerprint
        try:
            topology = reload_rules(self._topology, self._connections)
            if self._get_file_signatures() != self._last_attempt_signatures:
                return  # a file changed during the reload
            if topology.rules.input_digest != self._topology.rules.input_digest:
                self._apply_topology(topology)
                self._topology = topology
                log.info("%s has new rules: %s replaces %s", self._gate, topology.rules.fingerprint, old_fingerprint)
            elif self._last_error:
                log.info("%s: the rule files match the active rules %s again", self._gate, old_fingerprint)
            self._last_error = None
        except Exception as error:
            # Only a `StreamdqError` is known to contain no secret.
            error_message = str(error) if isinstance(error, StreamdqError) else f"loading raised {type(error).__name__}"
            if error_message != self._last_error:
                log.error("%s keeps its rules %s: %s", self._gate, old_fingerprint, error_message)
            self._last_error, self._retry_at = error_message, time.monotonic() + _RETRY_INTERVAL_SECONDS

    def _check_restart_required(self) -> None:
        outdated_paths = [path for path, content in self._initial_contents.items() if _read_content(path) != content]
        for path in outdated_paths:
            if path not in self._outdated_paths:
                log.warning("%s: %s has changed, which takes effect only after a restart", self._gate, path)
        self._outdated_paths = outdated_paths

    def _publish_metrics(self) -> None:
        metrics.RULES_INVALID.labels(self._gate).set(self._last_error is not None)
        metrics.RESTART_NEEDED.labels(self._gate).set(bool(self._outdated_paths))


def _get_file_signature(path: Path) -> tuple[int, ...] | None:
    """Detect changes without reading the file. `stat` follows symlinks, which Kubernetes uses to swap a ConfigMap."""
    try:
        file_stat = path.stat()
    except OSError:
        return None
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns


def _read_content(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() else None
    except OSError:
        return None
