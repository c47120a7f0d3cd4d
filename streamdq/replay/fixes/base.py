"""The interface of a fix."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from streamdq.core.batch import Batch
from streamdq.core.paths import Path


class Fix(ABC):
    def get_derived_fields(self, source_fields: Collection[Path]) -> set[Path]:
        """Return the fields that this fix is known to compute from any of `source_fields`."""
        return set()

    def get_non_null_targets(self) -> set[Path]:
        """Return the fields that this fix is known to set to a non-null value."""
        return set()

    @abstractmethod
    def apply_to_batch(self, batch: Batch) -> tuple[Batch, dict[int, str]]:
        """Return the repaired batch, and an error message for each row that failed. Messages quote no value."""
