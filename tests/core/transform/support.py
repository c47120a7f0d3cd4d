"""Helpers that return what the clean topic would receive."""

import hashlib
import hmac

from tests.core.helpers import build_batch, evaluate_batch
from tests.replay.fix_helpers import build_engine

MASK_KEY = "0123456789abcdef" * 2


def compute_hash(text, key=MASK_KEY):
    return hmac.new(key.encode(), text.encode(), hashlib.sha256).hexdigest()


def evaluate_records(rules, records, record_format=None, **envelope):
    return evaluate_batch(build_engine(record_format, rules), build_batch(records, **envelope))


def get_outputs(rules, records, record_format=None, **envelope):
    """Return each record's clean value, or its violation messages by rule if it is rejected."""
    verdicts = evaluate_records(rules, records, record_format, **envelope)
    return [
        value if verdict else {violation["rule"]: violation["message"] for violation in verdict.violations}
        for value, verdict in zip(verdicts.clean_batch.values, verdicts.to_list(), strict=True)
    ]
