"""The results of example records in the terminal."""

from streamdq.authoring.examples import ExampleResult
from streamdq.cli import output


def print_example_results(results: list[ExampleResult]) -> None:
    failures = [result for result in results if not result["passed"]]
    for failure in failures:
        output.print_lines(
            f"{failure['path']}: {failure['example']}",
            *(f"  should fail {rule}, but does not" for rule in failure["missing"]),
            *(f"  should pass {violation['rule']}, but: {violation['message']}" for violation in failure["unexpected"]),
        )
    if unchecked_rules := dict.fromkeys(rule for result in results for rule in result.get("unchecked", ())):
        output.print_lines(f"unchecked, because exists_in needs a gate: {', '.join(unchecked_rules)}")
    output.print_lines(f"{len(results) - len(failures)} passed, {len(failures)} failed")
