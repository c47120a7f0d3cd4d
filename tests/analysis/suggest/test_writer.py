from hypothesis import example, given, settings
from hypothesis import strategies as st

from streamdq.analysis.suggest.draft import Draft
from streamdq.analysis.suggest.writer import render_yaml
from streamdq.config.rules import load_rules
from streamdq.config.yaml_file import open_yaml_file
from streamdq.core.paths import Path

TEXT_FRAGMENTS = [
    *"$\"'\\#:,[]{}.-_ \n\t\x85\u2028\ufeff\x1b<&*!|%01eé😀",
    "${HOME}",
    "null",
    "No",
    "1e3",
    "<<",
    "0x",
    "1h",
]
TEXT = st.text(max_size=8) | st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=4).map("".join)


@settings(max_examples=100)
@given(TEXT, TEXT, st.lists(TEXT, min_size=1, max_size=4), st.floats(allow_nan=False, allow_infinity=False))
@example("<<", "$key", ["$${A}", "${A:-b}", "$$${A}", "_1", "1.0", ".5", "a - b", "a -"], 1e22)
def test_any_name_or_value_round_trips(tmp_path_factory, outer, inner, values, bound):
    draft, path = Draft([outer]), Path((outer, inner))
    draft.add_field(Path((outer,)), {"type": "object"}, values[0])
    draft.add_field(path, {"type": "string", "required": True, "one_of": values}, inner)
    draft.add_check("bound", {"field": "the bound", "min": bound})
    assert not draft.omissions
    draft.record_omission(outer, values[0])
    file = tmp_path_factory.getbasetemp() / "written.yaml"
    file.write_text(render_yaml(draft))

    with open_yaml_file(file) as data:
        assert data["fields"] == {field_path.text: entry.settings for field_path, entry in draft.fields.items()}
        assert float(data["checks"]["bound"]["min"]) == bound
    assert path in load_rules(file).fields
    assert file.read_text().replace("\n", "").isprintable()


def test_rules_that_fail_to_compile_are_reported_and_others_are_kept():
    draft = Draft([])
    draft.add_field(Path(("code",)), {"type": "string", "pattern": "(?=a)", "max_length": 3})
    draft.add_field(Path(("x" * 2000,)), {"type": "string"})
    assert draft.add_check("bad", {"sql": "undeclared > 0"}) is None
    assert [draft.add_check("code.type", {"sql": "code > 'a'"}) for _ in "12"] == ["code.type_too", "code.type_too_2"]

    assert [entry.settings for entry in draft.fields.values()] == [{"type": "string", "max_length": 3}]
    assert [subjects[0][:4] for subjects in draft.omissions.values()] == ["code", "xxxx", "bad"]
