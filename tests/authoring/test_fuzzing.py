"""A mutated configuration file either loads, or raises an error with its path and line number.

STREAMDQ_FUZZ_ROUNDS sets the number of mutated files, and STREAMDQ_FUZZ_SEED the random seed.
"""

import os
import random
import re
import shutil
from pathlib import Path

import pytest

from streamdq import Judge, StreamdqError
from streamdq.authoring.examples import ExampleSuite
from streamdq.authoring.file_types import FILE_TYPES, detect_file_type
from streamdq.core.errors import FileError
from streamdq.core.ruleset import RuleSet
from streamdq.infra import plugins

ROOT = Path(__file__).parents[2]
EDGE_CASE_VALUES = [
    *("null", "true", "-1", "0", "1e999", ".nan", "-.inf", "9" * 50, "9" * 5000, "0x" + "f" * 5000, "2026-13-01", "5%"),
    *("''", "[]", "{}", "[[]]", "[null]", "{a: b}", "{[a]: b}", "{? {a: b} : c}"),
    *("{<<: 1}", "&a [*a]", "*b", "${UNSET}"),
    *(r'"\0"', r'"\ud800"', r'"\U99999999"', r'"a\nb"', "é", "a" * 5000, "[" * 100, "'('", ".", "$key", "'a[][]'"),
    *("!!binary /w==", "!!set {a}", "!!omap [a: b]", "!!pairs [a: b]"),
    *("!!int x", "!!bool x", "!!float ''", "!x y", "="),
    *("x.py:f", "openrtb-currencies.txt", "openrtb-bid-request.schema.json", "{path: a.csv, column: a}"),
]
SEPARATORS = re.compile(r"(: +|, |[{}\[\]\n])")
WHOLE_FILE_CAUSES = re.compile("nested more than 64 deep|has no key of any streamdq file type|File name too long")


def apply_random_mutations(text, rng):
    parts = SEPARATORS.split(text)
    token_indices = [index for index in range(0, len(parts), 2) if parts[index].strip()]
    file_keys = rng.choice(FILE_TYPES).model.get_allowed_keys()
    keys = [*plugins.list_plugin_names("rule"), "when", "sample", "unit", "field", *file_keys]
    for index in rng.sample(token_indices, rng.choice([1, 1, 2])):
        indent = parts[index].removesuffix(parts[index].lstrip())
        is_key = parts[index + 1].startswith(":")
        other_token = parts[rng.choice(token_indices)]
        replacements = rng.choice([EDGE_CASE_VALUES, keys if is_key else EDGE_CASE_VALUES, [other_token]])
        parts[index] = indent + rng.choice(replacements)
    content = bytearray("".join(parts).encode())
    if rng.random() < 0.1:
        index = rng.randrange(len(content))
        content[index : index + rng.randrange(9)] = rng.randbytes(rng.randrange(3))
    return content


def assert_error_has_location(error, path):
    assert error.path == path
    assert re.search("[a-z]+ [a-z]+", error.cause), f"no description in: {error}"
    assert "\n" not in str(error)
    if error.line_number is None:
        assert WHOLE_FILE_CAUSES.search(error.cause), f"no line number in: {error}"
    else:
        assert str(error).startswith(f"{path}:{error.line_number}: ")
        assert 1 <= error.line_number <= len(path.read_bytes().splitlines()) + 1


def test_mutated_configuration_loads_or_raises_an_error_with_its_location(tmp_path):
    for directory in ("rules", "topologies", "sinks"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    original_texts = {path: path.read_text() for path in sorted(tmp_path.glob("*/*.yaml")) if "assets" not in path.name}
    for path in original_texts:  # otherwise an error might not be caused by the mutation
        detect_file_type(path).load(path)
    rng = random.Random(os.environ.get("STREAMDQ_FUZZ_SEED", "0"))
    outcomes = set()
    for _ in range(int(os.environ.get("STREAMDQ_FUZZ_ROUNDS", 300))):
        path = rng.choice(list(original_texts))
        path.write_bytes(apply_random_mutations(original_texts[path], rng))  # stays in `tmp_path` if the test fails
        try:
            loaded = detect_file_type(path).load(path)
        except FileError as error:
            assert_error_has_location(error, path)
            outcomes.add("rejected")
        else:
            if isinstance(loaded, RuleSet):
                Judge(loaded).judge([{}, {"price": 1, "imp": [{"id": "1"}], "device": "x"}])
            elif isinstance(loaded, ExampleSuite):
                list(loaded.run())
            outcomes.add("loaded")
        path.write_text(original_texts[path])
    assert outcomes == {"rejected", "loaded"}


def test_yaml_alias_expansion_is_size_limited(tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(f"fields: {{a: {{one_of: [&long {'x' * 20_000}{', *long' * 1000}]}}}}")
    with pytest.raises(StreamdqError, match="characters with aliases expanded"):
        detect_file_type(path)
