"""`streamdq compare OLD NEW SOURCE`."""

from tests.analysis.profile.support import run_cli, run_cli_json, write_input_file


def write_rule_files(old_fields, new_fields):
    return write_input_file("old.yaml", f"fields: {old_fields}"), write_input_file("new.yaml", f"fields: {new_fields}")


def test_a_change_of_rules_shows_what_it_newly_rejects_and_accepts():
    rules = write_rule_files(
        "{n: {min: 0, max: 10}}", "{n: {max: 5}, id: {unique_within: 1h}, z: {required: true, on_fail: warn}}"
    )
    write_input_file("a.jsonl", [{"n": n, "id": n % 100} for n in (-1, 1, 6, 7, 11)] + [{"id": 1}])
    report = run_cli_json("compare", *rules, "a.jsonl", "--examples", "1")
    rejected, accepted = report["newly_rejected"], report["newly_accepted"]
    assert (rejected["records"], rejected["rules"]) == (3, {"n.max": 2, "id.unique_within": 1})
    assert sorted(example["position"] for example in rejected["examples"]) == ["a.jsonl:3", "a.jsonl:6"]
    assert (accepted["records"], accepted["rules"]) == (1, {"n.min": 1})
    for counts, rule_file in zip((report["old"], report["new"]), rules, strict=True):
        check_report = run_cli_json("check", rule_file, "a.jsonl")
        assert counts == {key: check_report[key] for key in ("records", "clean", "quarantined", "rules")}
    result = run_cli("compare", *rules, "a.jsonl")
    assert result.return_value == 1
    assert "a.jsonl:3  n is 6" in result.output
    assert "z.required  no rule → 6" in result.output


def test_relaxed_rules_pass_across_multiple_batches():
    rules = write_rule_files("{n: {max: 5}}", "{n: {max: 20000}}")
    result = run_cli("compare", *rules, write_input_file("a.jsonl", [{"n": n} for n in range(25_000)]))
    assert (result.return_value, "Newly accepted: 19,995" in result.output) == (0, True)


def test_each_rule_set_parses_csv_from_stdin_with_its_declared_types():
    rules = write_rule_files("{n: {type: string, one_of: ['1,5', '9,5']}}", "{n: {type: number, max: 2}}")
    report = run_cli_json("compare", *rules, "-", input="n;z\n1,5;a\n9,5;b\n")
    assert report["old"]["quarantined"] == 0
    assert [example["position"] for example in report["newly_rejected"]["examples"]] == ["stdin:3"]


def test_fields_sensitive_in_either_rule_set_are_masked():
    rules = write_rule_files("{email: {pattern: '@'}}", "{email: {sensitive: true}}")
    write_input_file("a.jsonl", [{"email": "SECRET"}])
    for ordered_rules in (rules, rules[::-1]):
        output = run_cli("compare", *ordered_rules, "a.jsonl").output
        assert ("a.jsonl:1" in output, "SECRET" in output) == (True, False)
