from pathlib import Path

import pytest

from streamdq import Connections, Judge, StreamdqError, load_rules
from streamdq.authoring.lint import find_yaml_files, lint_files
from streamdq.config.includes import MAX_INCLUDE_DEPTH, MAX_INCLUDED_FILES
from streamdq.config.rules import compile_rules
from streamdq.config.topology import TopologySnapshot, load_topology
from streamdq.worker.reload import Reloader

TOPOLOGY = "gate: ads\nsource: ads\nrules: main.yaml"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def load_files(**files):
    """Write each argument as NAME.yaml, and load main.yaml."""
    write_files({f"{name}.yaml": content for name, content in files.items()})
    return load_rules("main.yaml")


def get_load_error(**files):
    with pytest.raises(StreamdqError) as exc_info:
        load_files(**files)
    return str(exc_info.value)


def get_failed_rules(rules, *records):
    return [[violation["rule"] for violation in verdict.violations] for verdict in Judge(rules).judge(list(records))]


def get_modifiers(rules):
    """Return (blocking, sample rate, whether there is a `when`) by rule name."""
    return {rule.name: (rule.blocking, rule.sample_rate, rule.when is not None) for rule in rules.rules}


def test_fields_merge_by_keyword_and_checks_and_monitors_by_name():
    rules = load_files(
        a="""
        event_time: at
        fields: {at: {type: timestamp}, price: {required: true, min: 0, max: 100}}
        checks: {even: {sql: price % 2 = 0, on_fail: warn}, not_six: {sql: price <> 6}}
        monitors: {volume: {measure: count, window: 1m, min: 5}}
        """,
        b="{fields: {price: {min: 0}}, monitors: {spend: {measure: sum, field: price, window: 1m, max: 9}}}",
        main="""
        include: [a.yaml, b.yaml]
        fields: {price: {max: 50, required: false}}
        checks: {even: {sql: price <> 8}}
        monitors: {volume: {measure: count, window: 1m, max: 7}}
        """,
    )
    records = [{"price": price} for price in (1, None, -1, 51, 6, 8)]
    assert get_failed_rules(rules, *records) == [[], [], ["price.min"], ["price.max"], ["not_six"], ["even"]]
    assert all(rule.blocking for rule in rules.rules)
    assert [(monitor.name, monitor.settings.min) for monitor in rules.monitors] == [("volume", None), ("spend", None)]
    assert rules.event_time.path.text == "at"


@pytest.mark.parametrize("is_own_entry_weak", [True, False])
@pytest.mark.parametrize(
    ("modifier", "expected"),
    [("on_fail: warn", (False, 1, False)), ("sample: 10%", (True, 0.1, False)), ("when: x > 5", (True, 1, True))],
)
def test_a_modifier_weakens_only_the_keywords_beside_it(modifier, expected, is_own_entry_weak):
    entries = ["fields: {x: {type: number, min: 0}}", f"fields: {{x: {{type: number, max: 9, {modifier}}}}}"]
    included_entry, own_entry = entries if is_own_entry_weak else reversed(entries)
    rules = load_files(a=included_entry, main=f"include: [a.yaml]\n{own_entry}")
    assert get_modifiers(rules) == {"x.type": (True, 1, False), "x.min": (True, 1, False), "x.max": expected}


def test_type_keeps_the_modifiers_that_all_keywords_have():
    rules = load_files(
        a="fields: {x: {min: 0, on_fail: warn, sample: 50%, when: x > 1}}",
        b="fields: {x: {sensitive: true}}",
        main="include: [a.yaml, b.yaml]\nfields: {x: {max: 9, on_fail: warn, sample: 10%, when: x > 2}}",
    )
    assert get_modifiers(rules)["x.type"] == (False, 0.5, False)


def test_a_modifier_without_a_keyword_applies_to_the_rules_that_its_file_includes():
    rules = load_files(
        a="fields: {x: {min: 0, sample: 50%}}",
        lenient="include: [a.yaml]\nfields: {x: {on_fail: warn}, y: {on_fail: warn}}",
        b="fields: {y: {min: 0}}",
        main="include: [b.yaml, lenient.yaml]",
    )
    warning, blocking = (False, 0.5, False), (True, 1, False)
    assert get_modifiers(rules) == {"x.type": warning, "x.min": warning, "y.type": blocking, "y.min": blocking}


def test_max_count_keeps_the_included_window():
    rules = load_files(
        a="fields: {x: {max_count: 5, within: 1m}}", main="include: [a.yaml]\nfields: {x: {max_count: 2}}"
    )
    assert rules.rules[0].raw_keywords == {"max_count": 2, "within": "1m"}


def test_sensitive_cannot_be_turned_off():
    files = {"a": "fields: {x: {sensitive: true}}", "b": "fields: {x: {sensitive: false}}"}
    assert load_files(**files, main="include: [a.yaml]\nfields: {x: {min: 0}}").sensitive_fields
    for includes in ("a.yaml", "a.yaml, b.yaml", "b.yaml, a.yaml"):
        error = get_load_error(main=f"include: [{includes}]\nfields: {{x: {{sensitive: false}}}}")
        assert error == "main.yaml:2: fields.x.sensitive: cannot be turned off, because a.yaml:1 sets it"


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("fields: {x: {max: N}}", "fields.x.max"),
        ("fields: {x: {max: 5, sample: N%}}", "fields.x.max"),
        ("checks: {c: {field: x, max: N}}", "checks.c"),
        ("monitors: {m: {measure: count, window: 1m, max: N}}", "monitors.m"),
    ],
)
def test_includes_that_disagree_are_rejected_unless_the_including_file_decides(template, name):
    files = {"a": template.replace("N", "1"), "b": "\n" + template.replace("N", "2")}
    error = get_load_error(**files, main="include:\n- a.yaml\n- b.yaml")
    assert error.startswith(f"main.yaml:3: include[1]: {name} differs between a.yaml:1 and b.yaml:2")
    assert load_files(main="include: [a.yaml, b.yaml]\n" + template.replace("N", "3")).fingerprint


def test_equal_text_that_names_two_files_is_a_disagreement():
    entry = "fields: {x: {in_file: ids.txt}}"
    write_files({"a/rules.yaml": entry, "a/ids.txt": "1", "b/rules.yaml": entry, "b/ids.txt": "2"})
    assert "fields.x.in_file differs" in get_load_error(main="include: [a/rules.yaml, b/rules.yaml]")
    rules = load_files(c="fields: {x: {in_file: a/ids.txt}}", main="include: [a/rules.yaml, c.yaml]")
    assert get_failed_rules(rules, {"x": "1"}, {"x": "2"}) == [[], ["x.in_file"]]


def test_equal_file_names_with_a_colon_are_a_disagreement():
    entry = "fields: {x: {not_in_file: 'denied-12:00.txt'}}"
    write_files({"a/rules.yaml": entry, "a/denied-12:00.txt": "1", "b/rules.yaml": entry, "b/denied-12:00.txt": "2"})
    assert "fields.x.not_in_file differs" in get_load_error(main="include: [a/rules.yaml, b/rules.yaml]")


def test_a_boolean_disagrees_with_a_number():
    files = {"a": "fields: {x: {not_one_of: [1]}}", "b": "fields: {x: {not_one_of: [true]}}"}
    assert "fields.x.not_one_of differs" in get_load_error(main="include: [a.yaml, b.yaml]", **files)


def test_a_disagreement_about_a_modifier_names_the_file_that_sets_it():
    files = {"a": "fields: {x: {min: 0}}", "b": "include: [a.yaml]\nfields: {x: {on_fail: warn}}"}
    message = get_load_error(main="include: [a.yaml, b.yaml]", **files)
    assert "fields.x.min differs between a.yaml:1 and b.yaml:2" in message


def test_includes_may_repeat_a_value_that_is_no_valid_file_name():
    entry = f'fields: {{x: {{one_of: ["\\0", "", {"a" * 5000}]}}}}'
    assert load_files(a=entry, b=entry, main="include: [a.yaml, b.yaml]").names[-1] == "x.one_of"


def test_a_file_that_is_reached_twice_is_merged_once():
    write_files({"lib/a.yaml": "include: [../base.yaml]"})
    Path("link.yaml").symlink_to("base.yaml")
    rules = load_files(base="fields: {x: {min: 0}}", main="include: [lib/a.yaml, base.yaml, link.yaml]")
    assert rules.names == ["decode", "x.type", "x.min"]
    expected_paths = ["main.yaml", "lib/a.yaml", "lib/../base.yaml", "base.yaml", "link.yaml"]
    assert list(rules.files) == [Path(path).absolute() for path in expected_paths]


def test_a_cycle_names_each_include():
    error = get_load_error(main="include: [a.yaml]", a="\ninclude: [b.yaml]", b="\n\ninclude: [./a.yaml]")
    assert error == "b.yaml:3: include[0]: the includes form a cycle: a.yaml:2 -> b.yaml:3 -> a.yaml"


@pytest.mark.parametrize(
    ("included_text", "expected_start"),
    [
        ("fields:\n  x:\n    mni: 0", "a.yaml:3: fields.x.mni: unknown key; did you mean 'min'?"),
        ("fields:\n  x:\n    min: zero", "a.yaml:3: fields.x.min: x is a number"),
        (
            "fields:\n  x:\n    min: 10",
            "a.yaml:3: fields.x.min: is above max, so no value could pass (included by main",
        ),
        ("fields:\n  x:\n    min: 0\n    when: y > 0", "a.yaml:4: fields.x.when: "),
        ("fields:\n  k: {one_of: [a]}\n  x:\n    min: 0\n    when: k = 'b'", "a.yaml:5: fields.x.when: SQL compares"),
        ("fields:\n  x:\n    min: 0\n    sample: 2", "a.yaml:4: fields.x.sample: "),
        ("fields:\n  zip:\n    one_of: [02138]", "a.yaml:3: fields.zip.one_of: YAML drops"),
        ("fields:\n  x: 5", "a.yaml:2: fields.x: must be a mapping"),
        ("checks:\n  c:\n    sql: y > 0", "a.yaml:3: checks.c.sql: "),
        ("monitors:\n  m:\n    measure: count", "a.yaml:2: monitors.m: 'window' is missing"),
        ("\nevent_time: y", "a.yaml:2: event_time: "),
        ("\nfield: {}", "a.yaml:2: field: unknown key"),
        ("\ninclude: [b.yaml]", "a.yaml:2: include[0]: there is no file b.yaml"),
        ("\ninclude: b.yaml", "a.yaml:2: include: must be a list"),
        ("- x", "a.yaml:1: must be a mapping"),
        ("fields: {\n[", "a.yaml:2: not valid YAML"),
    ],
)
def test_an_error_names_the_file_and_line_of_its_key(included_text, expected_start):
    error = get_load_error(a=included_text, main="include: [a.yaml]\nfields: {x: {max: 9, when: x > 1}}")
    assert error.startswith(expected_start)


def test_an_error_in_an_override_names_the_including_file():
    error = get_load_error(a="fields: {x: {min: 0}}", main="include: [a.yaml]\nfields:\n  x:\n    when: y > 0")
    assert error.startswith("main.yaml:4: fields.x.when: ")


def test_the_depth_and_count_of_includes_are_limited():
    chain = {f"a{index}": f"include: [a{index + 1}.yaml]" for index in range(MAX_INCLUDE_DEPTH)}
    chain[f"a{MAX_INCLUDE_DEPTH}"] = "fields: {}"
    assert len(load_files(**chain, main="include: [a1.yaml]").files) == 1 + MAX_INCLUDE_DEPTH
    assert "nested more than 10 deep" in get_load_error(main="include: [a0.yaml]")
    files = {f"b{index}": "fields: {}" for index in range(MAX_INCLUDED_FILES + 1)}
    assert "more than 100 files" in get_load_error(**files, main=f"include: {[f'{name}.yaml' for name in files]}")


def test_paths_are_relative_to_the_file_that_has_the_keyword():
    library = """
    fields: {x: {in_file: ids.txt}}
    checks: {shape: {json_schema: schema.json}, odd: {python: checks.py:is_odd}}
    """
    main = "include: [../lib/a.yaml]\nfields: {x: {required: true}, y: {in_file: ids.txt}}"
    write_files({"lib/a.yaml": library, "lib/ids.txt": "1", "rules/main.yaml": main, "rules/ids.txt": "2"})
    write_files({"lib/schema.json": '{"required": ["y"]}', "lib/checks.py": "is_odd = lambda row: row['x'] == '1'"})
    failed_rules = get_failed_rules(load_rules("rules/main.yaml"), {"x": "1", "y": "2"}, {"x": "2"})
    assert failed_rules == [[], ["x.in_file", "shape", "odd"]]


def test_the_fingerprint_covers_included_settings_and_their_variables(monkeypatch):
    monkeypatch.setenv("LIMIT", "1")
    fingerprint = load_files(a="fields: {x: {min: '${LIMIT}'}}", main="include: [a.yaml]").fingerprint
    assert load_files(a="fields: {x: {min: '${LIMIT}'}}  # a comment").fingerprint == fingerprint
    monkeypatch.setenv("LIMIT", "2")
    assert load_files().fingerprint != fingerprint
    expected = compile_rules({"fields": {"x": {"min": 1}}}, Path()).fingerprint
    assert load_files(main="fields: {x: {min: 1}}").fingerprint == expected


@pytest.fixture
def reload_after(monkeypatch):
    """Return a function that loads main.yaml, calls its argument and returns the rule sets that a reload applies."""
    monkeypatch.setattr("streamdq.worker.reload._DEBOUNCE_SECONDS", 0)

    def reload_rules(edit_files):
        write_files({"gate.yaml": TOPOLOGY})
        applied_topologies = []
        reloader = Reloader(load_topology("gate.yaml"), Connections(), applied_topologies.append)
        reloader.check_for_changes()
        edit_files()
        reloader.check_for_changes()
        return [topology.rules for topology in applied_topologies]

    return reload_rules


def swap_list_files():
    for source, destination in [("a.txt", "old.txt"), ("b.txt", "a.txt"), ("old.txt", "b.txt")]:
        Path(source).rename(destination)


def test_a_change_to_an_included_file_is_reloaded(reload_after):
    write_files({"main.yaml": "include: [a.yaml]", "a.yaml": "fields: {x: {min: 0}}"})
    [rules] = reload_after(lambda: write_files({"a.yaml": "fields: {x: {max: 100}}"}))
    assert rules.names[-1] == "x.max"
    assert reload_after(lambda: write_files({"a.yaml": "fields: {x: {max: 100}}  # a comment"})) == []


def test_swapped_contents_of_two_files_are_reloaded(reload_after):
    write_files({"main.yaml": "fields: {x: {in_file: a.txt}, y: {in_file: b.txt}}", "a.txt": "1", "b.txt": "2"})
    [rules] = reload_after(swap_list_files)
    assert get_failed_rules(rules, {"x": "2", "y": "2"}) == [["y.in_file"]]
    assert rules.fingerprint == "1dc0fb051b9a23fa"  # that of release 0.1.0


def test_a_keyword_order_that_changes_the_inferred_type_is_reloaded(reload_after):
    write_files({"main.yaml": "fields: {x: {one_of: [1, 2], min: 0}}"})
    [rules] = reload_after(lambda: write_files({"main.yaml": "fields: {x: {min: 0, one_of: [1, 2]}}"}))
    assert get_failed_rules(rules, {"x": 1.5}) == [["x.one_of"]]


def test_a_new_target_of_a_link_to_a_file_that_is_reached_twice_is_reloaded(reload_after):
    files = {"main": "include: [v1.yaml, latest.yaml]", "v1": "fields: {x: {min: 0}}", "v2": "fields: {x: {max: 9}}"}
    write_files({f"{name}.yaml": content for name, content in files.items()})
    Path("latest.yaml").symlink_to("v1.yaml")
    Path("next.yaml").symlink_to("v2.yaml")
    [rules] = reload_after(lambda: Path("next.yaml").replace("latest.yaml"))
    assert rules.names[-1] == "x.max"


@pytest.mark.parametrize(
    "text",
    [
        "fields: {x: {in_file: a.txt, not_in_file: b.txt}}",
        "fields: {x: {in_cidr: a.txt, not_in_cidr: b.txt}}",
        "variants: {by: t, cases: {a: {fields: {x: {in_file: a.txt}}}, b: {fields: {x: {in_file: b.txt}}}}}",
    ],
)
def test_the_fingerprint_depends_on_which_file_has_a_content_and_not_on_the_directory(text):
    files = {"main.yaml": text, "a.txt": "192.0.2.1", "b.txt": "192.0.2.2"}
    write_files(files | {f"copy/{name}": content for name, content in files.items()})
    fingerprint = load_rules("copy/main.yaml").fingerprint
    assert load_files().fingerprint == fingerprint
    swap_list_files()
    assert load_files().fingerprint != fingerprint


def test_a_child_process_loads_the_included_files_that_its_parent_read():
    write_files({"gate.yaml": TOPOLOGY, "main.yaml": "include: [a.yaml]", "a.yaml": "fields: {x: {min: 0}}"})
    snapshot = TopologySnapshot.from_topology(load_topology("gate.yaml"))
    Path("a.yaml").unlink()
    assert snapshot.load_rules(Connections()).names[-1] == "x.min"


def test_lint_accepts_a_library_that_is_valid_where_it_is_included():
    library = "checks: {positive: {sql: x > 0}}"
    main = "include: [../lib/used.yaml]\nfields: {x: {type: number}}"
    write_files({"lib/used.yaml": library, "lib/unused.yaml": library, "rules/main.yaml": main})
    results = lint_files(find_yaml_files([Path()]))
    assert [result["path"] for result in results if result["error"]] == ["lib/unused.yaml"]


def test_variants_merge_case_by_case():
    rules = load_files(
        a="variants: {by: kind, cases: {view: {fields: {x: {min: 0}}}, ping: }}",
        main="include: [a.yaml]\nvariants: {cases: {view: {fields: {x: {max: 9, on_fail: warn}}}, click: {}}}",
    )
    records = [{"kind": kind, "x": -1} for kind in ("view", "ping", "click", "other")]
    assert get_failed_rules(rules, *records) == [["view/x.min"], [], [], ["variants"]]
    assert [rule.name for rule in rules.rules if not rule.blocking] == ["view/x.max"]
    error = get_load_error(main="include: [a.yaml]\nvariants: {by: type}")
    assert error == "main.yaml:2: variants.by: differs from a.yaml:1, whose cases are for that field"
    error = get_load_error(b="variants: {on_fail: warn}", main="include: [a.yaml, b.yaml]")
    assert "variants.on_fail differs between a.yaml:1 and b.yaml:1" in error


def test_transforms_run_in_order_and_once_for_each_file():
    rules = load_files(
        base="transform: [x = x * 2]\nfields: {x: {type: integer}}",
        a="include: [base.yaml]\ntransform: [x = x + 1]",
        main="include: [a.yaml, base.yaml]\ntransform: [x = x * 10]\nfields: {x: {one_of: [70]}}",
    )
    assert get_failed_rules(rules, {"x": 3}, {"x": 4}) == [[], ["x.one_of"]]
    error = get_load_error(a="include: [base.yaml]\ntransform:\n- x = x + 1\n- x = unknown(x)")
    assert error.startswith("a.yaml:4: transform[1]: ")


def test_a_mask_cannot_be_turned_off():
    rules = load_files(
        a="fields: {x: {type: string, mask: remove}}", main="include: [a.yaml]\nfields: {x: {min_length: 1}}"
    )
    assert len(rules.masks) == 1
    error = get_load_error(main="include: [a.yaml]\nfields: {x: {mask: null}}")
    assert error == "main.yaml:2: fields.x.mask: cannot be turned off, because a.yaml:1 sets it"
