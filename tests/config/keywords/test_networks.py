import random
from ipaddress import IPv4Network, IPv6Network

import pytest

from streamdq import StreamdqError, load_rules
from tests.core.helpers import get_failed_rules, get_failure_messages

NETWORKS = ["192.0.2.0/24", "2001:db8::/32", "::ffff:198.51.100.0/120", "203.0.113.7"]


def get_failure_flags(keyword, setting, values):
    failed_rules = get_failed_rules({"fields": {"ip": {keyword: setting}}}, [{"ip": value} for value in values])
    return list(map(bool, failed_rules))


def test_every_notation_of_an_address_has_one_verdict():
    members = ["192.0.2.1", "::ffff:192.0.2.1", "::FFFF:C000:201", "0:0:0:0:0:ffff:c000:0201", "198.51.100.255"]
    members += ["2001:db8::1", "2001:0DB8:0000:0000:0000:0000:0000:0001", "2001:db8::0.0.0.1", "203.0.113.7"]
    others = ["192.0.3.0", "::ffff:192.0.1.255", "2001:db9::", "203.0.113.8", "::", "0.0.0.0", "c000:201::"]
    expected = [True] * len(members) + [False] * len(others)
    assert get_failure_flags("not_in_cidr", NETWORKS, members + others) == expected
    assert get_failure_flags("in_cidr", NETWORKS, members + others) == [not flag for flag in expected]


@pytest.mark.parametrize("keyword", ["in_cidr", "not_in_cidr"])
@pytest.mark.parametrize("copy_count", [1, 20])
def test_text_that_is_not_an_address_fails_both_keywords(keyword, copy_count):
    values = ["", " 192.0.2.1", "192.0.2.1\n", "192.0.2.1\0", "192.0.2.01", "192.0.2.1:80", "192.0.513", "3221225985"]
    values += ["0xc0.0.2.1", "192.0.2.1/32", "192.0.2.\u0661", "[2001:db8::1]", "2001:db8::1%eth0", "::ffff:192.0.2.01"]
    records = [{"ip": value} for value in values] * copy_count
    messages = get_failure_messages({"fields": {"ip": {keyword: NETWORKS}}}, records)
    assert all(message[f"ip.{keyword}"].endswith(", not an IP address") for message in messages)


def test_missing_values_pass_and_list_elements_are_reported_without_sensitive_values():
    rules = {"fields": {"ips[]": {"not_in_cidr": NETWORKS, "sensitive": True}}}
    assert get_failure_messages(rules, [{}, {"ips": [None]}]) == [{}, {}]
    assert get_failure_messages(rules, [{"ips": [None, "::1", "192.0.2.1"]}]) == [
        {"ips[].not_in_cidr": "ips[2] is (hidden), in a denied network"}
    ]


def test_a_default_route_covers_only_its_ip_version():
    values = ["255.255.255.255", "::ffff:0.0.0.0", "::", ":".join(["ffff"] * 8)]
    assert get_failure_flags("not_in_cidr", ["0.0.0.0/0"], values) == [True, True, False, False]
    assert get_failure_flags("not_in_cidr", ["::/0"], values) == [False, False, True, True]


def test_overlapping_networks_agree_with_the_standard_library(file_writer, monkeypatch):
    monkeypatch.setattr("streamdq.config.keywords.lookup_files._CHUNK_ROWS", 50)
    rng = random.Random(0)
    networks = [
        network_class((rng.getrandbits(10) << bit_count - 10 | rng.getrandbits(3), length), strict=False)
        for network_class, bit_count in ((IPv4Network, 32), (IPv6Network, 128))
        for length in rng.choices([6, 8, 9, 10, 16, bit_count - 1, bit_count], k=80)
    ]
    edges = [(network[index], step) for network in networks for index, step in ((0, -1), (0, 0), (-1, 0), (-1, 1))]
    addresses = [edge + step for edge, step in edges if 0 <= int(edge) + step < 2**edge.max_prefixlen]
    file_writer("networks.txt", "\n".join(map(str, networks)))
    expected = [any(address in network for network in networks) for address in addresses]
    assert get_failure_flags("not_in_cidr", "networks.txt", list(map(str, addresses))) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", "\ufeff# networks\r\n\r\n 192.0.2.0/24 # first\r\n\ufeff; more\r\n2001:DB8::/32 ; SBL1"),
        ("list.txt", "192.0.2.0/24\r2001:db8::/32#second\r"),
        ("list.csv", "owner,network\na,192.0.2.0/24\nb,\nc, 2001:db8::/32\n"),
        ("list.jsonl", '{"network": "192.0.2.0/24"}\n{}\n{"network": "2001:db8::/32"}'),
    ],
)
def test_each_file_format_gives_the_same_verdicts(file_writer, name, content):
    file_writer(name, content)
    setting = name if name == "list.txt" else {"path": name, "column": "network"}
    assert get_failure_flags("not_in_cidr", setting, ["192.0.2.1", "2001:db8::1", "::1"]) == [True, True, False]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("192.0.2.1/24", "has host bits set"),
        ("192.0.2.0/33", "has a prefix that is longer"),
        ("::/129", "has a prefix that is longer"),
        ("::ffff:0:0/96", "would match every IPv4 address"),
        *((line, "is not one network") for line in ("192.0.2.0/", "192.0.02.0/24", "::1;::2", "::1, ::2", "::/1/1")),
    ],
)
def test_an_invalid_network_is_rejected_with_its_line(file_writer, line, cause):
    file_writer("list.txt", f"# networks\n\n::1\n{line}\n")
    with pytest.raises(StreamdqError, match=f'list.txt:4: "{line}" {cause}'):
        get_failure_flags("not_in_cidr", "list.txt", [])


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("192.0.2.0/24", "in_cidr: must be a list of networks"),
        ("[192.0.2.0/24, 192.0.2]", r'in_cidr\[1\]: "192.0.2" is not one network'),
        ("[10]", r"in_cidr\[0\]: must be a string"),
        ("[]", "at least 1 item"),
        ("{path: list.csv, colum: a}", "did you mean 'column'"),
    ],
)
def test_an_invalid_setting_is_rejected(file_writer, setting, cause):
    with pytest.raises(StreamdqError, match=cause):
        load_rules(file_writer("rules.yaml", f"fields: {{ip: {{in_cidr: {setting}}}}}"))
