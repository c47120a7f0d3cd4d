"""Renders a report as JUnit XML for CI servers, with one test case per rule."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from streamdq.analysis.check.report import EMPTY_SOURCE_MESSAGE, Report

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def render_junit_xml(report: Report, suite_name: str) -> bytes:
    """A test case fails only if the check fails. Warnings and tolerated failures go to `system-out`."""
    root, suite_name = Element("testsuites"), _escape_invalid_characters(suite_name)
    suite = SubElement(root, "testsuite", name=suite_name, errors="0")
    if report.fails_as_empty:
        test_case = SubElement(suite, "testcase", classname=suite_name, name="the source has records")
        SubElement(test_case, "failure", message=EMPTY_SOURCE_MESSAGE)
    field_messages = defaultdict[str, list[str]](list)  # by rule
    for unmatched_field in report.unmatched_fields:
        for rule_name in unmatched_field.rule_names:
            field_messages[rule_name].append(_escape_invalid_characters(unmatched_field.format_message()))
    for rule_name, checked_count, failed_count in report.counts.iter_rules():
        test_case = SubElement(suite, "testcase", classname=suite_name, name=_escape_invalid_characters(rule_name))
        summary = f"{failed_count:,} of {checked_count:,} records failed"
        examples = [f"{position}  {message}" for position, message in report.examples[rule_name]]
        details = _escape_invalid_characters("\n".join([summary, *examples]))
        if not checked_count:
            SubElement(test_case, "skipped", message=". ".join(field_messages[rule_name]) or "no record was checked")
        elif failed_count and rule_name not in report.warning_rule_names and not report.passed:
            SubElement(test_case, "failure", message=summary).text = details
        elif failed_count:
            SubElement(test_case, "system-out").text = details
        if field_messages[rule_name]:
            SubElement(test_case, "system-err").text = "\n".join(field_messages[rule_name])
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("skipped", str(len(suite.findall("*/skipped"))))
    indent(root)
    xml: bytes = tostring(root, "utf-8", xml_declaration=True)
    return xml + b"\n"


def _escape_invalid_characters(text: str) -> str:
    return _INVALID_XML_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
