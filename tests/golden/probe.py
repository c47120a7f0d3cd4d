"""Prints the command tree and the Python API as JSON. It runs in the interpreter of the code under test."""

import annotationlib
import inspect
import json
import sys
from datetime import UTC, datetime
from decimal import Decimal
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import click

import streamdq

DOCUMENTED_IMPORTS = {
    "streamdq": (
        "Condition ConfigError Connections Distribution Expression Failures FieldProfile Judge Profile Record RuleSet "
        "Scope StreamdqError Unavailable Verdict Violation attach load_rules profile_of"
    ),
    "streamdq.core.formats.base": "Format",
    "streamdq.formats.settings": "FormatSettings",
    "streamdq.replay": "Request Result replay",
    "streamdq.sinks.base": "Sink",
    "streamdq.sources": "Source",
    "streamdq.sources.files": "FileSource",
}
DOCUMENTED_CALLABLES = [
    "streamdq:load_rules",
    "streamdq:profile_of",
    "streamdq:attach",
    "streamdq:Judge",
    "streamdq:Judge.judge",
    "streamdq:Record",
    "streamdq:Connections",
    "streamdq:Expression",
    "streamdq.formats.settings:FormatSettings.open",
    "streamdq.sinks.base:Sink.send",
    "streamdq.replay:replay",
    "streamdq.replay:Request",
]
# A converter function's name is internal, so its type is described by the samples that it accepts.
TYPE_SAMPLES = ["90s", "5%", "7", "2026-01-31T09:00Z", "latin-1", ";", "some/path"]
TIMESTAMP_MS = 1767225600000


def find_root_command():
    """Returns the Click group that the `streamdq` console script invokes."""
    [script] = distribution("streamdq").entry_points.select(group="console_scripts", name="streamdq")
    with mock.patch.object(click.Command, "main", autospec=True, return_value=0) as main, mock.patch("sys.exit"):
        script.load()()
    return main.call_args.args[0]


def is_accepted(parameter, sample):
    try:
        parameter.type.convert(sample, parameter, None)
    except click.BadParameter:
        return False
    return True


def describe_parameter(parameter):
    info = parameter.to_info_dict()
    description = {key: info[key] for key in ("required", "multiple", "envvar", "is_flag", "hidden") if info.get(key)}
    if parameter.nargs != 1:
        description["nargs"] = parameter.nargs
    if (default := info["default"]) is not None:
        description["default"] = "(computed)" if callable(default) else str(default)
    if isinstance(parameter.type, click.Choice):
        description["choices"] = list(parameter.type.choices)
    elif isinstance(parameter.type, click.IntRange):
        description["range"] = [parameter.type.min, parameter.type.max]
    elif not info.get("is_flag"):
        accepted = [sample for sample in TYPE_SAMPLES if is_accepted(parameter, sample)]
        description["accepts"] = "any text" if accepted == TYPE_SAMPLES else accepted
    return description


def describe_commands(command, path="streamdq", parent=None):
    context = click.Context(command, parent, **command.context_settings)
    parameters = command.get_params(context)
    arguments = [parameter for parameter in parameters if isinstance(parameter, click.Argument)]
    options = {
        " ".join(sorted(parameter.opts + parameter.secondary_opts)): describe_parameter(parameter)
        for parameter in parameters
        if parameter not in arguments
    }
    commands = {path: {"arguments": list(map(describe_parameter, arguments)), "options": options}}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        commands |= describe_commands(command.get_command(context, name), f"{path} {name}", context)
    return commands


def describe_signature(reference):
    module_name, _, attributes = reference.partition(":")
    target = import_module(module_name)
    for attribute in attributes.split("."):
        target = getattr(target, attribute)
    return [
        parameter.name
        + ("" if parameter.default is parameter.empty else "=")
        + ("" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else f" ({parameter.kind.description})")
        for parameter in inspect.signature(target, annotation_format=annotationlib.Format.STRING).parameters.values()
    ]


def describe_api():
    entry_points = {}
    for entry_point in distribution("streamdq").entry_points:
        entry_point.load()
        entry_points.setdefault(entry_point.group, []).append(entry_point.name)
    return {
        "imports": {
            module: [name for name in names.split() if hasattr(import_module(module), name)]
            for module, names in DOCUMENTED_IMPORTS.items()
        },
        "__all__": sorted(set(streamdq.__all__) & set(DOCUMENTED_IMPORTS["streamdq"].split())),
        "signatures": {reference: describe_signature(reference) for reference in DOCUMENTED_CALLABLES},
        "entry_points": {group: sorted(names) for group, names in entry_points.items()},
        "errors": {
            "ConfigError": isinstance(streamdq.ConfigError("message"), streamdq.StreamdqError),
            "Unavailable": isinstance(streamdq.Unavailable("message", "service"), streamdq.StreamdqError),
        },
    }


def read_attributes(instance, names):
    return {name: getattr(instance, name) for name in names.split()}


def describe_profile():
    """Reads the attributes that have the name of a JSON key, and the exceptions that docs/profile.md lists."""
    values = [{"price": 2.5, "at": "2026-01-01T00:00:00Z"}, {"price": -1}, {}]
    profile = streamdq.profile_of([streamdq.Record(value, b"key", [], TIMESTAMP_MS + 5) for value in values])
    price, event_time = profile.fields["price"], profile.fields["at"]
    assert isinstance(profile, streamdq.Profile)
    assert isinstance(price, streamdq.FieldProfile)
    assert isinstance(price.numbers, streamdq.Distribution)
    field_attributes = (
        "type unit types places missing null missing_rate null_rate distinct unique exact sensitive is_map "
        "times lengths order follows"
    )
    return {
        "profile": read_attributes(profile, "source records sampled_from tombstones undecodable undecodable_examples"),
        "left_out": profile.left_out,
        "envelope": list(profile.envelope),
        "sizes.count": profile.sizes.count,
        "traffic": read_attributes(profile.traffic, "per_second partitions"),
        "as_json": sorted(profile.as_json()),
        "field": read_attributes(price, field_attributes) | {"top": sorted(price.top), "sample": sorted(price.sample)},
        "numbers": read_attributes(price.numbers, "count min max mean negative zero exact"),
        "quantile": price.numbers.quantile(0.99),
        "histogram_count": sum(count for _, _, count in price.numbers.histogram),
        "times.min": event_time.times.min,
        "delay.max": event_time.delay.max,
    }


def describe_rule_sets(rules_directory):
    descriptions = {}
    for name in ("ad-clicks.yaml", "ad-impressions.yaml", "assets.yaml", "openrtb.yaml"):
        rules = streamdq.load_rules(rules_directory / name)
        file_names = sorted(path.name for path in rules.files)
        descriptions[name] = {"names": rules.names, "files": file_names}
        # A fingerprint covers the bytes of a Python check, comments included. `describe_verdicts` covers that case.
        if not any(file_name.endswith(".py") for file_name in file_names):
            descriptions[name]["fingerprint"] = rules.fingerprint
    return descriptions


def describe_verdicts():
    rules = streamdq.load_rules("keywords.yaml")
    assert isinstance(rules, streamdq.RuleSet)
    lines = Path("keywords.jsonl").read_text().splitlines()
    values = [*lines, None, b"\xff", {"id": "z", "at": datetime(2026, 1, 1, tzinfo=UTC), "code": Decimal(1)}]
    records = [streamdq.Record(value, b"key", [("via", b"app")], TIMESTAMP_MS) for value in values]
    verdicts = streamdq.Judge(rules).judge([*records, streamdq.Record({"id": "y"}, timestamp_ms=TIMESTAMP_MS)])
    return {
        "fingerprint": rules.fingerprint,
        "verdicts": [read_attributes(verdict, "valid violations") for verdict in verdicts],
    }


if __name__ == "__main__":
    sections = {
        "python_api": describe_api(),
        "profile": describe_profile(),
        "shipped_rules": describe_rule_sets(Path(sys.argv[1])),
        "verdicts": describe_verdicts(),
        "commands": describe_commands(find_root_command()),
    }
    print(json.dumps(sections))
