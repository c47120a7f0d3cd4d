"""Decodes each record with only the paths of its case, so that its cost does not grow with the number of cases."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

import numpy as np

from streamdq.core.batch import Batch
from streamdq.core.extract import EMPTY_DOCUMENT
from streamdq.core.formats.base import DecodedBatch, Document, JsonDocuments
from streamdq.core.paths import Path
from streamdq.core.table import Table
from streamdq.core.variants import VariantPaths, group_rows
from streamdq.formats.json.parser import Parser, build_parser, find_member_order, parse_texts


class CaseDecoder:
    """Decodes the discriminator, and then one case at a time, which also keeps a case's objects adjacent in memory."""

    def __init__(self, paths: VariantPaths, decode_values: Callable[[Parser, Sequence[bytes]], DecodedBatch]) -> None:
        self._discriminator, self._decode_values = paths.discriminator, decode_values
        self._path_groups: list[Collection[Path]] = [*paths.case_paths, paths]  # the last is for records with no case
        self._parsers: dict[int, Parser] = {}
        self._get_exact_parser = cache(lambda index: build_parser(self._path_groups[index], is_exact=True))
        discriminator_paths = [paths.discriminator.column.path]
        self._parse_discriminator = build_parser(discriminator_paths)
        self._parse_discriminator_exactly = build_parser(discriminator_paths, is_exact=True)

    def decode_batch(self, batch: Batch) -> DecodedBatch:
        values = batch.values if isinstance(batch.values, list) else list(batch.values)
        partial_documents, errors = self._decode_values(self._parse_discriminator, values)
        table = Table(
            batch,
            JsonDocuments(
                partial_documents, lambda rows: [self._parse_discriminator_exactly(values[row]) for row in rows]
            ),
        )
        case_indices = self._discriminator.compute_case_indices(table).copy()
        del table, partial_documents
        skipped_index = len(self._path_groups)
        case_indices[list(errors)] = skipped_index
        if not all(values):
            case_indices[[row for row, value in enumerate(values) if value is None]] = skipped_index
        documents = np.full(len(values), None, object)
        documents.fill(EMPTY_DOCUMENT)
        for index, rows in enumerate(group_rows(case_indices, skipped_index)):
            if texts := list(map(values.__getitem__, rows.tolist())):
                case_documents, case_errors = parse_texts(self._get_parser(index, texts[0]), texts)
                documents[rows] = np.fromiter(case_documents, object, len(rows))
                errors |= {int(rows[offset]): error for offset, error in case_errors.items()}

        def decode_exactly(rows: list[int]) -> Iterator[Document]:
            return (self._get_exact_parser(int(case_indices[row]))(values[row]) for row in rows)

        return JsonDocuments(documents.tolist(), decode_exactly), errors

    def _get_parser(self, index: int, sample: bytes) -> Parser:
        if index not in self._parsers:
            paths = self._path_groups[index]
            self._parsers[index] = build_parser(paths, member_order=find_member_order(paths, sample))
        return self._parsers[index]
