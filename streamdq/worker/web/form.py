"""Describes a gate's fields, for the console's record form."""

from typing import Any

import msgspec

from streamdq.config.yaml_file import open_yaml_file
from streamdq.core.fieldtypes import TimestampType
from streamdq.core.masking import RecordMasker
from streamdq.core.ruleset import Rule, RuleSet
from streamdq.core.table import Column
from streamdq.gate.gate import Gate
from streamdq.worker.web.access import Role
from streamdq.worker.web.endpoints import RequestContext, Routes

routes = Routes()
_MAX_CHOICES = _MAX_EXAMPLES = 30


class FormInput(msgspec.Struct, omit_defaults=True):
    name: str
    steps: list[str]
    type: str
    unit: str | None
    required: bool
    sensitive: bool
    choices: list[Any]
    case: str | None = None  # the input is shown only while the discriminator selects this case
    is_discriminator: bool = False


class Form(msgspec.Struct):
    inputs: list[FormInput]
    fields_by_rule: dict[str, list[str]] = msgspec.field(name="fields_of")
    examples: dict[str, Any]


@routes.get("/v1/gates/{gate}/form", Role.VIEWER)
def get_form(context: RequestContext, gate: str) -> Form:
    local_gate = context.app.get_gate(gate)
    rules = local_gate.engine.rules
    return Form(
        inputs=build_inputs(rules),
        fields_by_rule={name: [path.text for path in rules.get_rule_fields(name)] for name in rules.names},
        examples=_load_masked_examples(local_gate),
    )


def build_inputs(rules: RuleSet) -> list[FormInput]:
    case_columns = [(case.fields[path], case.name) for case in rules.cases for path in case.own_paths]
    case_paths = {column.path for column, _ in case_columns}
    common_columns = [(column, None) for path, column in rules.fields.items() if path not in case_paths]
    rules_by_name = {rule.name: rule for rule in rules.rules}
    return [
        _build_input(rules, rules_by_name, column, case_name)
        for column, case_name in [*common_columns, *case_columns]
        if not column.path.is_envelope and not column.path.list_path and column.type.name != "object"
    ]


def _build_input(rules: RuleSet, rules_by_name: dict[str, Rule], column: Column, case_name: str | None) -> FormInput:
    field_name = column.path.text
    rule_prefix = field_name if case_name is None else f"{case_name}/{field_name}"
    one_of_rule = None if column.sensitive else rules_by_name.get(f"{rule_prefix}.one_of")
    choices = one_of_rule.raw_keywords.get("one_of", []) if one_of_rule else []
    if is_discriminator := bool(rules.cases) and column.path == rules.cases[0].discriminator.column.path:
        choices = [case.name for case in rules.cases]
    return FormInput(
        name=field_name,
        steps=[str(step) for step in column.path.steps],
        type=column.type.name,
        unit=column.type.unit if isinstance(column.type, TimestampType) else None,
        required=f"{rule_prefix}.required" in rules_by_name,
        sensitive=column.sensitive,
        choices=choices if len(choices) <= _MAX_CHOICES else [],
        case=case_name,
        is_discriminator=is_discriminator,
    )


def _load_masked_examples(gate: Gate) -> dict[str, Any]:
    """Load the records of the examples file next to the rule file, which `streamdq test` runs."""
    rules_path = gate.topology.rules.files[0]
    if not (examples_path := rules_path.with_suffix(f".examples{rules_path.suffix}")).is_file():
        return {}
    with open_yaml_file(examples_path) as data:
        examples = data.get("examples")
    records = {str(name): example.get("record") for name, example in _filter_mapping_items(examples)}
    masked_paths = gate.engine.rules.masked_paths
    return {
        name: RecordMasker(masked_paths, [record]).mask_document(record)
        for name, record in _filter_mapping_items(records)[:_MAX_EXAMPLES]
    }


def _filter_mapping_items(container: Any) -> list[tuple[Any, dict[str, Any]]]:
    return [item for item in container.items() if isinstance(item[1], dict)] if isinstance(container, dict) else []
