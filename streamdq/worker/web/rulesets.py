"""Endpoints that describe the rule sets of this worker's gates."""

from typing import Any, Literal

from streamdq.core.rules.base import Dimension
from streamdq.core.ruleset import Rule
from streamdq.core.table import KAFKA_TIMESTAMP_COLUMN, REDACTED
from streamdq.gate.gate import Gate
from streamdq.worker.web.access import Role
from streamdq.worker.web.endpoints import ApiModel, RequestContext, Routes

routes = Routes("Catalogue")


class FieldEntry(ApiModel):
    name: str
    type: str
    sensitive: bool


class RuleEntry(ApiModel):
    name: str
    """The name used in violations."""
    fields: list[str]
    """The fields that the rule reads. Empty for a rule that receives the whole record."""
    keywords: dict[str, Any]
    """As in the rule file, such as `{"min": 0}`. The `one_of` of a sensitive field is hidden."""
    case: str | None
    """The case of `variants` whose records the rule applies to. Null if it applies to all records."""
    when: str | None
    on_fail: Literal["quarantine", "warn"]
    sample: float
    dimension: Dimension


class RuleSetEntry(ApiModel):
    gate: str
    fingerprint: str
    """Changes whenever the rules do."""
    requests: str | None
    """The Kafka topic for validation requests."""
    responses: str | None
    fields: list[FieldEntry]
    rules: list[RuleEntry]


@routes.get("/v1/rulesets", Role.VIEWER, operation_id="rule_sets")
def list_rule_sets(context: RequestContext) -> list[RuleSetEntry]:
    """The rule set of each gate that this worker runs."""
    return list(map(_build_rule_set_entry, context.app.gates))


@routes.get("/v1/rulesets/{gate}", Role.VIEWER, operation_id="rule_set")
def get_rule_set(context: RequestContext, gate: str) -> RuleSetEntry:
    """One gate's fields and rules."""
    return _build_rule_set_entry(context.app.get_gate(gate))


def _build_rule_set_entry(gate: Gate) -> RuleSetEntry:
    rules, topics = gate.topology.rules, gate.settings.validation
    return RuleSetEntry(
        gate=gate.name,
        fingerprint=rules.fingerprint,
        requests=topics.requests if topics else None,
        responses=topics.responses if topics else None,
        fields=[
            FieldEntry(name=path.text, type=column.type.name, sensitive=column.sensitive)
            for path, column in rules.fields.items()
        ],
        rules=list(map(_build_rule_entry, rules.rules)),
    )


def _build_rule_entry(rule: Rule) -> RuleEntry:
    columns = [column for keyword in rule.keywords for column in keyword.columns]
    keywords = dict(rule.raw_keywords)
    if any(column.sensitive for column in columns):
        # With a verdict, the listed values would reveal the record's value; violation messages omit them too.
        listing_keys = ("one_of", "not_one_of", "in_cidr", "not_in_cidr")
        keywords |= {key: REDACTED for key in listing_keys if isinstance(keywords.get(key), list)}
    return RuleEntry(
        name=rule.name,
        fields=list(dict.fromkeys(column.path.text for column in columns if column is not KAFKA_TIMESTAMP_COLUMN)),
        keywords=keywords,
        case=rule.case.name if rule.case else None,
        when=rule.when.text if rule.when else None,
        on_fail="quarantine" if rule.blocking else "warn",
        sample=rule.sample_rate,
        dimension=rule.dimension,
    )
