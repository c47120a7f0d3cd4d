"""Fixtures for real services, the `services` marker, and the policy that CI skips nothing."""

# ruff: noqa: E402 - assert rewriting must be registered before the modules are imported

import os
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(*(f"tests.{path.parent.name}" for path in Path(__file__).parent.glob("*/__init__.py")))

from tests.harness import TestEnvironment, run_environment
from tests.services import Redis, ServiceUnavailableError, run_kafka, run_redis
from tests.services.container import Container
from tests.services.process import Process
from tests.services.registry import Registry, run_registry

# Deterministic examples, and no deadlines, which a busy machine would exceed.
settings.register_profile(
    "quick", derandomize=True, max_examples=50, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")


# These tests mostly wait. Starting them first overlaps them with CPU-bound tests and shortens the tail of the run.
_SLOW_TEST_PATTERNS = (
    "campaign/",
    "replay/test_replay",
    "test_outages",
    "test_demo",
    "test_crashes",
    "console/",
    "monitoring/",
)

# A test that uses one of these fixtures, directly or through another fixture, gets the `services` marker.
_SERVICE_FIXTURES = {
    "kafka",
    "dedicated_kafka",
    "secured_kafka",
    "redis_server",
    "module_redis_server",
    "alertmanager",
    "postgresql",
    "browser",
    "demo_factory",
}


def pytest_configure() -> None:
    """Disable the JVM's optimizing compiler, which costs a short-lived broker more CPU than it saves."""
    os.environ.setdefault("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")


def pytest_itemcollected(item: pytest.Function) -> None:
    if _SERVICE_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.services)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: [pattern not in item.location[0] for pattern in _SLOW_TEST_PATTERNS])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Fail a test without the `services` marker if it starts a server, also in a module or session fixture."""

    def reject_server_start(_server: object) -> None:
        pytest.fail("This test starts a server: add `@pytest.mark.services`, or add its fixture to _SERVICE_FIXTURES")

    with pytest.MonkeyPatch.context() as monkeypatch:
        if not item.get_closest_marker("services"):
            monkeypatch.setattr(Process, "start", reject_server_start)
            monkeypatch.setattr(Container, "__enter__", reject_server_start)
        return (yield)


def pytest_xdist_setupnodes(config: pytest.Config) -> None:
    """Start one broker for all test processes, which inherit its address in STREAMDQ_TEST_KAFKA."""
    if not os.environ.get("STREAMDQ_TEST_KAFKA") and "not services" not in config.option.markexpr:
        exit_stack = ExitStack()
        config.add_cleanup(exit_stack.close)
        with suppress(ServiceUnavailableError):  # the `kafka` fixture reports it for each test
            os.environ["STREAMDQ_TEST_KAFKA"] = exit_stack.enter_context(run_kafka()).address


@pytest.fixture(scope="session")
def kafka() -> Iterator[str]:
    """The bootstrap address of the shared broker. Each test must use unique topic and group names."""
    if address := os.environ.get("STREAMDQ_TEST_KAFKA"):
        yield address
    else:
        with skip_if_unavailable(run_kafka()) as broker:
            yield broker.address


@pytest.fixture
def redis_server() -> Iterator[Redis]:
    """An empty Redis that the test may stop and start."""
    with skip_if_unavailable(run_redis()) as server:
        yield server


@pytest.fixture(scope="module")
def module_redis_server() -> Iterator[Redis]:
    with skip_if_unavailable(run_redis()) as server:
        yield server


@pytest.fixture
def registry() -> Iterator[Registry]:
    """A fake Schema Registry. It runs in a thread, so it needs no `services` marker."""
    with run_registry() as registry:
        yield registry


@pytest.fixture
def environment(kafka: str, tmp_path: Path) -> Iterator[TestEnvironment]:
    with skip_if_unavailable(run_environment(kafka, tmp_path)) as environment:
        yield environment


@pytest.fixture(scope="module")
def module_environment(kafka: str, tmp_path_factory: pytest.TempPathFactory) -> Iterator[TestEnvironment]:
    """A worker takes seconds to start, so tests that leave it running share one environment."""
    with skip_if_unavailable(run_environment(kafka, tmp_path_factory.mktemp("environment"))) as environment:
        yield environment


@contextmanager
def skip_if_unavailable[Service](service: AbstractContextManager[Service]) -> Iterator[Service]:
    """Enter `service`, or skip the test with a message that says what to install."""
    try:
        with service as running_service:
            yield running_service
    except ServiceUnavailableError as error:
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return _fail_if_skipped_in_ci((yield))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Print each distinct skip reason once."""
    for reason in sorted({report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])}):
        terminalreporter.write_line(reason, yellow=True)


def _fail_if_skipped_in_ci[Report: (pytest.TestReport, pytest.CollectReport)](report: Report) -> Report:
    # Pytest reports an expected failure as skipped too, but that test did run.
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI allows no skips. {report.longrepr[2]}"
    return report
