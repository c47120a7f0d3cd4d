"""Compares two sources, reading each once."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from streamdq.analysis.compare.drift import Difference, Tolerance, compare_profiles
from streamdq.analysis.compare.equality import RecordComparator
from streamdq.analysis.compare.records import DiffOptions, RecordDiff, SpoolDiffer
from streamdq.analysis.compare.spool import open_spool
from streamdq.analysis.profile import Profile, Profiler
from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.formats.base import Document
from streamdq.sources import ProgressCallback, Source

VERSION = 1


@dataclass(frozen=True)
class Comparison:
    a: Profile
    b: Profile
    differences: list[Difference]
    record_diff: RecordDiff | None  # None without a key

    @property
    def has_differences(self) -> bool:
        has_record_differences = self.record_diff is not None and self.record_diff.has_differences
        return has_record_differences or any(difference.significant for difference in self.differences)

    def to_json(self) -> Mapping[str, Any]:
        attribute_names = ("source", "records", "tombstones", "undecodable", "left_out")
        a, b = ({name: getattr(side, name) for name in attribute_names} for side in (self.a, self.b))
        results = {"differences": self.differences, "records": self.record_diff}
        return {"version": VERSION, "differs": self.has_differences, "a": a, "b": b, **results}


def compare_sources(
    sources: Sequence[Source],
    names: Sequence[str],
    options: DiffOptions,
    tolerance: Tolerance,
    on_progress: ProgressCallback,
) -> Comparison:
    profiles, normalizers = [], []
    spool_context = open_spool(sources, options.key_paths, options.ignored_paths, options.sensitive_paths)
    with spool_context if options.key_paths else nullcontext() as spool:
        for side, (source, name) in enumerate(zip(sources, names, strict=True)):
            profiler = Profiler(source, options.sensitive_paths)
            for batch in source.batches():
                documents: list[Document | None] = []
                profiler.add_batch(batch, documents if spool else None)
                if spool:
                    spool.add_batch(side, batch, documents)
                on_progress(round(500 * (side + source.done / (source.total or float("inf")))), 1000)
            profiles.append(profiler.build_profile(name))
            normalizers.append(profiler.get_normalizers())
            if spool and profiles[side].readable_count and not spool.keyed_counts[side]:
                raise _build_missing_key_error(profiles[side], options)
        a, b = profiles
        # Two undecodable sources would otherwise compare as equal.
        if a.undecodable and b.undecodable and not (a.readable_count or b.readable_count):
            position, reason = a.undecodable_examples[0]
            raise StreamdqError(f"no record of either side decodes ({position}: {reason}); see --format and --schema")
        record_diff = SpoolDiffer(spool, options, RecordComparator(*normalizers)).compute_diff() if spool else None
        return Comparison(a, b, compare_profiles(a, b, tolerance, options.ignored_paths), record_diff)


def _build_missing_key_error(profile: Profile, options: DiffOptions) -> StreamdqError:
    """Without this error, a misspelled key would pair no records and so report no differences."""
    fields = profile.fields | profile.envelope
    hints = [format_suggestion(path.text, fields) for path in options.key_paths if path.text not in fields]
    key = ", ".join(map(str, options.key_paths))
    return StreamdqError(f"no record of {profile.source} has the key {key}{next(iter(hints), '')}")
