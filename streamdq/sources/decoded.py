"""The format of sources whose records are already dicts: Parquet, Avro container files and SQL."""

from collections.abc import Callable, Collection
from typing import Any, override

from streamdq.core.batch import Headers
from streamdq.core.formats.base import Document, Undecodable
from streamdq.core.patch import ObjectPatch, patch_value
from streamdq.core.paths import Path
from streamdq.sources.tabular import TabularFormat


class DecodedFormat(TabularFormat):
    @override
    def decoder(self, paths: Collection[Path] | None) -> Callable[[Any], Document]:
        def decode_record(value: Any) -> Document:
            if type(value) is not dict:
                raise Undecodable("not a record")
            return value

        return decode_record

    @override
    def apply_patch(self, original: Any, before: Document, patch: ObjectPatch, headers: Headers | None) -> Any:
        return patch_value(before, patch)
