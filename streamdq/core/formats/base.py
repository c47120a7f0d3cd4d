from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import msgspec

from streamdq.core.batch import Batch, Headers
from streamdq.core.diff import ABSENT, iter_differences, to_path_steps
from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.extract import EMPTY_DOCUMENT
from streamdq.core.patch import ObjectPatch, patch_value
from streamdq.core.paths import Path

type Document = dict[str, Any]
type PathSteps = tuple[str | None, ...]
type DecodedBatch = tuple[Sequence[Document], dict[int, str]]  # a document for each row, and decode errors by row
type JsonEncoder = Callable[[Document], bytes]  # raises `SchemaMismatch`
MAX_DEPTH = 500


class JsonDocuments(list[Document]):
    """Documents from JSON text, in which a number with a point or an exponent was rounded to a float.

    `decode_exactly` decodes the given rows again, with a Decimal for each number that the rounding changed.
    """

    def __init__(self, documents: Iterable[Document], decode_exactly: Callable[[list[int]], Iterable[Document]]):
        super().__init__(documents)
        self.decode_exactly = decode_exactly


class PlainDocuments(JsonDocuments):
    """Whole documents, of a batch whose values are JSON text without framing."""


class Undecodable(Exception):
    """Fails one record's `decode` rule. The message must not quote the record, which may be sensitive."""


class Unwritable(StreamdqError):
    """A change cannot be encoded in its record. The message must not quote the value, which may be sensitive."""

    steps: PathSteps = ()  # the path of the change, unless the message names it

    def prepend_steps(self, *steps: str | None) -> Self:
        self.steps = (*steps, *self.steps)
        return self


class SchemaMismatch(Exception):
    """A schema refuses the value at `steps` of a JSON document. Neither `steps` nor `problem` may quote the record."""

    def __init__(self, steps: PathSteps, problem: str, member_name: str | None = None) -> None:
        super().__init__(steps, problem)
        self.steps, self._problem, self._member_name = steps, problem, member_name

    @classmethod
    def from_unknown_member(cls, steps: PathSteps, name: str, field_names: Iterable[str]) -> Self:
        return cls(steps, f"that the schema lacks{format_suggestion(name[:100], field_names)}", name[:100])

    def format_message(self, *, shows_member_name: bool) -> str:
        subject = Path(self.steps).text or "the record"
        if self._member_name is not None:
            subject += f" has a member '{self._member_name}'" if shows_member_name else " has a member"
        return f"{subject} {self._problem}"


def decode_inputs(decode: Callable[[Any], Document], inputs: Iterable[Any]) -> tuple[list[Document], dict[int, str]]:
    documents: list[Document] = []
    errors, empty_document, append = {}, EMPTY_DOCUMENT, documents.append
    for value in inputs:
        try:
            append(empty_document if value is None else decode(value))
        except Undecodable as error:
            errors[len(documents)] = str(error)
            append(empty_document)
    return documents, errors


class Format(ABC):
    """A codec for record values. A subclass implements `decoder`, and `_with_value` or `rewrite` to support fixes."""

    all_text: ClassVar[bool] = False  # decoded values are strings, which are parsed as their field's type
    has_only_finite_numbers: ClassVar[bool] = False  # no NaN or infinity, so `compare` need not search for them
    supports_multiprocessing: ClassVar[bool] = False  # it and its values can be pickled, for `check --processes`
    omits_zero_values: bool = False  # a field that cannot be null is removed by setting it to 0 or ""
    uses_registry: bool = False  # `doctor` then checks the connection to the schema registry

    @abstractmethod
    def decoder(self, paths: Collection[Path] | None) -> Callable[[Any], Document]:
        """Return a function that decodes one item of `inputs(batch)`, which is never None, to a document.

        The function raises `Undecodable` to fail that record, `Unavailable` to retry the batch, and nothing else.
        If `paths` is None, it must return the whole record as nested dicts and lists. Otherwise it may omit values
        outside `paths`, and may return objects as msgspec structs with attributes named by `extract.to_slot_name`.
        """

    def bind_paths(self, paths: Collection[Path]) -> Format:
        """Return a format that decodes and rewrites a renamed field under its name in `paths`, which rules use.

        It must not change this format. The result must return itself, so that one record has one set of names.
        """
        return self

    def batch_decoder(self, paths: Collection[Path] | None) -> Callable[[Batch], DecodedBatch]:
        """Return a function that decodes a batch to one document per row and an error message per undecodable row.

        A tombstone or an undecodable record gets `EMPTY_DOCUMENT`. An override must agree with `decoder`, and may
        return `ColumnarDocuments` unless `paths` is None.
        """
        decode = self.decoder(paths)
        return lambda batch: decode_inputs(decode, self.inputs(batch))

    def inputs(self, batch: Batch) -> Sequence[Any]:
        """Return the decoder's input for each row, with None for a tombstone. Called once, before decoding `batch`."""
        return batch.values

    def estimate_element_counts(self, values: Sequence[Any]) -> Iterable[int]:
        """Estimate, from above, how many list elements decoding creates for each value. Batches are split by it."""
        return [len(value) if type(value) is bytes else 0 for value in values]

    def rewrite(self, original: bytes, changes: Mapping[Path, Any], headers: Headers | None = None) -> bytes:
        """Return `original` with each path in `changes` set to its value, and every other value unchanged.

        A path with `[]` sets the field in every element. `headers` are the record's, and may identify its schema.
        Raises `Unwritable`, or any error from decoding `original`.
        """
        self.decoder(None)(original)
        for path, value in changes.items():
            try:
                if path.is_envelope:
                    raise Unwritable("it is not part of the record's value")
                original = self._with_value(original, path, value)
            except Unwritable as error:
                raise Unwritable(f"cannot set {path}: {error}") from None
        return original

    def rewrite_document(
        self, original: bytes, before: Document | None, after: Document, headers: Headers | None
    ) -> bytes:
        """Rewrite `original` so that it decodes to `after`. `before` is its document, or None if it is undecodable.

        By default, a field that `after` lacks is set to null. Raises what `rewrite` raises.
        """
        if before is None:
            raise Unwritable("the record did not decode, so the function must return bytes")
        differences = iter_differences(before, after, enters_lists=False)
        changes = {Path(to_path_steps(steps)): None if new is ABSENT else new for steps, _, new in differences}
        return self.rewrite(original, changes, headers)

    def apply_patch(self, original: bytes, before: Document, patch: ObjectPatch, headers: Headers | None) -> bytes:
        """Return `original`, which decodes to `before`, with the changes in `patch`. Raises what `rewrite` raises.

        Unlike the documents that `rewrite_document` compares, a patch identifies each list element's original.
        """
        return self.rewrite_document(original, before, patch_value(before, patch), headers)

    def splice_values(self, originals: list[Any], path: Path, new_values: list[Any]) -> list[Any] | None:
        """Optionally set `path` in each of `originals`, which decode, faster than `apply_patch` would.

        A result is None unless `path` can be stored in only one location of that record, and only that changed. The
        caller uses a result only if `path` then decodes to its new value, which differs from the old one. The value
        `ABSENT` removes a field.
        """
        return None

    def find_absences(self, values: list[Any], path: Path) -> list[bool]:
        """Return whether each of `values` is known to store nothing at `path`, not even a value that decoding skips."""
        return [False] * len(values)

    def build_json_encoder(self, topic: str) -> JsonEncoder | None:
        """Return a function that encodes a JSON document as a producer to `topic` would, or None without a schema.

        Validation uses it for plain JSON. May raise `Unavailable`.
        """
        return None

    def encode_document(self, document: Document) -> bytes | None:
        """Encode a new record, or return None if this format can only rewrite an existing one."""
        return None

    def _with_value(self, record: bytes, path: Path, value: Any) -> bytes:
        """Return `record`, which is known to decode, with `path` set to `value`, or raise `Unwritable`."""
        raise Unwritable("this format cannot be written")

    def as_bytes(self, values: Sequence[Any]) -> Sequence[bytes]:
        """Return the bytes that sampling hashes for each value, tombstones included. They must be deterministic."""
        return [value if type(value) is bytes else msgspec.json.encode(value, enc_hook=repr) for value in values]
