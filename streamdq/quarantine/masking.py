"""Masks `sensitive` values in the output of the quarantine commands."""

from functools import partial

from streamdq.core.case_sql import compile_by_case
from streamdq.core.errors import StreamdqError
from streamdq.core.masking import RecordMasker
from streamdq.core.quarantine import QuarantinedBatch
from streamdq.core.ruleset import DECODE_RULE, DELIVER_RULE, RuleSet
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.sql import SqlPredicate
from streamdq.core.verdicts import Violation

_REDACTED_MESSAGE = "(hidden: it was written under earlier rules and may quote a sensitive value)"


class SensitiveFieldError(StreamdqError):
    """A filter reads a sensitive field. The CLI suggests `--unmask`; the HTTP API has no such option."""


class Masker:
    """A no-op if `unmask` is set or the rules have no sensitive field."""

    def __init__(self, rules: RuleSet, *, unmask: bool) -> None:
        self._rules = rules
        self.sensitive_paths = SensitivePaths() if unmask else rules.masked_paths
        self.is_active = bool(self.sensitive_paths.paths)

    def check_condition(self, where: str | None) -> None:
        """Refuse a `where` expression that reads a sensitive field, since the selected records reveal its value."""
        if self.is_active and where is not None:
            predicates = compile_by_case(self._rules.fields, self._rules.cases, partial(SqlPredicate, where))
            for column in (column for predicate in predicates.values() for column in predicate.columns):
                if self.sensitive_paths.is_overlapping(column.path):
                    raise SensitiveFieldError(f"{column.path} is sensitive, so a condition cannot read it")

    def mask_violations(self, quarantined: QuarantinedBatch, row: int, record_masker: RecordMasker) -> list[Violation]:
        """Redact messages written under earlier rules, which may quote a field that has since become sensitive."""
        if not self.is_active:
            return quarantined.violations[row]
        has_current_rules = quarantined.fingerprints[row] == self._rules.fingerprint.encode()
        return [
            violation | {"message": record_masker.redact_message(violation["message"])}
            if has_current_rules or self._is_message_safe(violation["rule"])
            else violation | {"message": _REDACTED_MESSAGE}
            for violation in quarantined.violations[row]
        ]

    def _is_message_safe(self, rule_name: str) -> bool:
        # A check may have read other fields under the earlier rules. A field rule's name identifies its field.
        fields = self._rules.get_rule_fields(rule_name)
        prefixes = ["", *(f"{case.name}/" for case in self._rules.cases)]
        is_field_rule = bool(fields) and rule_name.startswith(tuple(f"{prefix}{fields[0]}." for prefix in prefixes))
        is_sensitive = any(map(self.sensitive_paths.is_overlapping, fields))
        return rule_name in (DECODE_RULE, DELIVER_RULE) or (is_field_rule and not is_sensitive)
