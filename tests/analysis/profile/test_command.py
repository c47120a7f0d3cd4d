"""`streamdq profile`: output formats, redaction of sensitive values, and topic sources."""

from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path
from typing import override

import pytest

from streamdq.core.errors import StreamdqError
from tests.analysis.profile.support import run_cli, run_cli_json, write_input_file
from tests.harness import Broker, Record, get_now_ms

MARKUP = '</title></style><script>alert(1)</script><img src=x onerror="alert(2)">'


class HtmlPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    @override
    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    @override
    def handle_data(self, data):
        self.text += data


def render_all_views(*arguments):
    output = run_cli("profile", *arguments).output + run_cli("profile", *arguments, "--json", "--html", "p.html").output
    return output + HtmlPage("p.html").text


def test_the_terminal_view_shows_each_fields_statistics():
    write_input_file("a.jsonl", [{"price": n - 2, "currency": "USD" if n % 4 else None} for n in range(100)])
    output = " ".join(run_cli("profile", "a.jsonl").output.split())
    assert "price integer - - 100 Values: -2 to 97 (p5 2, p50 47, p95 92) █" in output
    assert 'currency string - 25% 1 Top: "USD" 100%' in output


def test_data_is_escaped_in_html_and_terminal_output():
    name = write_input_file("<b>.jsonl", [{"<i>\x1b[2J": MARKUP, "n": n, "rich": "[red]x\u202e"} for n in range(30)])
    run_cli("profile", name, "--html", "p.html")
    page = HtmlPage("p.html")
    assert MARKUP in page.text
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "b", "i", "link"}
    assert not page.attributes & {"src", "onerror"}
    output = run_cli("profile", name).output
    assert "[red]x\\u202e" in output
    assert not set(output + page.text) & {"\x1b", "\u202e"}


def test_sensitive_values_are_in_no_view():
    write_input_file("r.yaml", "fields: {device.ip: {sensitive: true}, pin: {sensitive: true}, map: {sensitive: true}}")
    records = [
        {"device": {"ip": "SECRET", "os": "linux"}, "pin": 7319, "map": {"SECRET": ["SECRET"]}},
        {"device": '{"ip": "SECRET"}', "device.ip": "SECRET", "pin": [7319]},
        {"device": [{"ip": "SECRET"}]},
    ]
    output = render_all_views(write_input_file("a.jsonl", records), "--rules", "r.yaml")
    assert [word for word in ("SECRET", "7319", "7,319", "linux") if word in output] == ["linux"]
    assert run_cli_json("profile", "a.jsonl", "--rules", "r.yaml")["fields"]["device.ip"]["missing"] == 2
    write_input_file("a.csv", "PIN ,Device.IP,Map\nSECRET,SECRET,SECRET\n")
    assert "SECRET" not in render_all_views("a.csv", "--rules", "r.yaml")


def test_an_empty_source_and_stdin_are_profiled():
    assert "Records: 0" in render_all_views(write_input_file("a.jsonl", ""))
    assert run_cli_json("profile", "-", input='{"a": 1}\nnonsense\n')["undecodable"] == 1


def test_integers_of_any_size_stay_exact():
    prime = 2**61 - 1  # Python's hash modulus, so all of its multiples collide
    write_input_file("a.jsonl", [{"id": n * prime} for n in range(25_000)])
    field = run_cli_json("profile", "a.jsonl")["fields"]["id"]
    assert (field["distinct"], field["numbers"]["max"]) == (25_000, 24_999 * prime)


def test_the_html_report_cannot_overwrite_the_source():
    with pytest.raises(StreamdqError, match="also an input"):
        run_cli("profile", write_input_file("a.jsonl", [{}]), "--html", "a.jsonl")


def test_a_topic_is_sampled_in_every_partition(kafka, monkeypatch):
    start_ms = get_now_ms() - 3_600_000
    high_volume_records = [
        Record({"at": start_ms + 100 * n - 2000, "debug": False}, b"k", [("v", b"1")], start_ms + 100 * n, 0)
        for n in range(1000)
    ]
    low_volume_records = [Record(value, None, [], start_ms, 1) for value in ({"debug": True}, b"{", None)]
    with closing(Broker(kafka)) as broker:
        broker.create_topic(topic := broker.generate_unique_name(), 2)
        broker.produce_records(topic, high_volume_records + low_volume_records)
        monkeypatch.setattr("streamdq.analysis.profile.profiler.TOPIC_SAMPLE_SIZE", 200)
        source = ("profile", f"kafka:{topic}", "--kafka", kafka)
        sampled_report = run_cli_json(*source)
        full_report = run_cli_json(*source, "--all")
        tail_report = run_cli_json(*source, "--last", "500")
        assert "Rate: 10 a second" in run_cli(*source).output
    assert (sampled_report["traffic"]["partitions"], sampled_report["sampled_from"]) == ({"0": 199, "1": 3}, 1003)
    assert (full_report["records"], full_report["sampled_from"]) == (1003, None)
    assert (tail_report["records"], tail_report["sampled_from"]) == (500, None)
    rates = [report["traffic"]["per_second"] for report in (sampled_report, full_report)]
    assert rates == pytest.approx([10, 10], rel=0.01)
    assert (full_report["undecodable"], full_report["tombstones"], full_report["sizes"]["min"]) == (1, 1, 1)
    fields = full_report["fields"]
    assert (fields["at"]["unit"], fields["at"]["delay_ms"]["quantiles"]["p50"]) == ("ms", 2000)
    assert (fields["$key"]["missing"], fields["$headers.v"]["top"]) == (1, [{"value": 1, "count": 1000}])


def test_ambiguous_cells_stay_strings_and_are_reported():
    write_input_file("a.csv", "sum;day;\n1.100;01/02/2024;\n2.250;03/02/2024;\n")
    report = run_cli_json("profile", "a.csv")
    assert {name: field["type"] for name, field in report["fields"].items()} == {"sum": "string", "day": "string"}
    assert "--decimal" in report["left_out"][0]
    assert "--date-format" in report["left_out"][1]
    explicit_format_report = run_cli_json("profile", "a.csv", "--decimal", ",", "--date-format", "%d/%m/%Y")
    assert (explicit_format_report["fields"]["sum"]["numbers"]["max"], explicit_format_report["left_out"]) == (2250, [])


def test_flattened_and_repeated_columns_of_a_sensitive_field_are_hidden():
    write_input_file("r.yaml", "fields: {'items[].card': {sensitive: true}, device.ip: {sensitive: true}}")
    columns = ["items.0.card", "items[1].card", "items_2_card", "device_ip", "device.ip", "device.ip"]
    write_input_file("a.csv", f"{','.join(columns)},items.0.sku,device_os\n{'SECRET,' * len(columns)}socks,ios\n")
    output = run_cli("profile", "a.csv", "--rules", "r.yaml").output
    assert [word in output for word in ("SECRET", "socks", "ios")] == [False, True, True]


def test_ip_addresses_are_not_parsed_as_numbers_with_thousands_separators():
    write_input_file("a.csv", "ip,n\n192.168.100.200,1\n192.168.100.201,2\n")
    assert run_cli_json("profile", "a.csv")["fields"]["ip"]["types"] == {"string": 2}
