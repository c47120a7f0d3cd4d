from pathlib import Path
from typing import override

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.formats.base import Format
from tests.core.helpers import extract_messages


class PassthroughFormat(Format):
    @override
    def decoder(self, paths):
        return lambda value: value


def evaluate_typed_documents(rules, documents):
    """Evaluate decoded documents with non-JSON values, such as the `Decimal` and `datetime` of Avro and Parquet."""
    engine = Engine(compile_rules(rules, Path()), PassthroughFormat())
    return extract_messages(engine.evaluate_batch(Batch(documents)))
