"""Scheduled runs and their periods across daylight saving transitions."""

from datetime import datetime

import pytest

from streamdq.core.units import DAY_MS, to_datetime, to_epoch_ms
from streamdq.monitoring.scheduled.period import Period
from tests.monitoring.scheduled.support import load_scheduled_check

DST_TRANSITIONS = [
    ("Europe/Berlin", "2027-03-28T01:00Z"),
    ("Europe/Berlin", "2027-10-31T01:00Z"),
    ("America/Santiago", "2027-04-04T03:00Z"),  # at midnight
    ("America/Santiago", "2027-09-05T04:00Z"),
    ("Australia/Lord_Howe", "2027-10-02T15:30Z"),  # by half an hour
    ("Australia/Lord_Howe", "2027-04-03T15:00Z"),
]


def get_periods_around(check, transition):
    """Returns the periods from 1 day before `transition` to 2 days after it, keyed by due time in epoch ms."""
    transition_ms = to_epoch_ms(datetime.fromisoformat(transition))
    due_ms, periods = transition_ms - DAY_MS, {}
    while (due_ms := check.cron.get_next_due_ms(due_ms)) < transition_ms + 2 * DAY_MS:
        periods[due_ms] = Period.from_check(check, to_datetime(due_ms))
    return periods


@pytest.mark.parametrize(
    ("cron", "last"),
    [
        ("0 6 * * *", "1d"),
        ("30 2 * * *", "1d"),
        ("0 0 * * *", "1d"),
        ("0 */6 * * *", "6h"),
        ("0 */3 * * *", "3h"),
        ("30 */2 * * *", "2h"),
        ("0 * * * *", "1h"),
        ("45 * * * *", "1h"),
    ],
)
@pytest.mark.parametrize("delay", ["0s", "30m", "6h", "1d"])
def test_consecutive_periods_are_contiguous(tmp_path, cron, last, delay):
    for zone, transition in DST_TRANSITIONS:
        check = load_scheduled_check(tmp_path, cron=cron, timezone=zone, last=last, delay=delay)
        periods = get_periods_around(check, transition)
        starts, ends = zip(*(period.range_ms for period in periods.values()), strict=True)
        assert starts[1:] == ends[:-1], (zone, transition)
        assert all(start < end <= due_ms for start, end, due_ms in zip(starts, ends, periods, strict=True))


@pytest.mark.parametrize(("zone", "transition"), DST_TRANSITIONS[:2])
@pytest.mark.parametrize("delay", ["0s", "1h"])
def test_short_periods_of_a_nightly_cron_are_contiguous(tmp_path, zone, transition, delay):
    check = load_scheduled_check(tmp_path, cron="*/30 1-4 * * *", timezone=zone, last="30m", delay=delay)
    night_ranges = [
        period.range_ms
        for due_ms, period in get_periods_around(check, transition).items()
        if transition[:10] in str(to_datetime(due_ms))
    ]
    assert [start for start, _ in night_ranges[1:5]] == [end for _, end in night_ranges[:4]]


@pytest.mark.parametrize(("zone", "transition"), DST_TRANSITIONS[:2])
@pytest.mark.parametrize("hour", [2, 6])
def test_a_delay_to_midnight_gives_full_calendar_days(tmp_path, zone, transition, hour):
    check = load_scheduled_check(tmp_path, cron=f"0 {hour} * * *", timezone=zone, last="1d", delay=f"{hour}h")
    periods = get_periods_around(check, transition).values()
    assert {f"{period.since:%H:%M} {period.until:%H:%M}" for period in periods} == {"00:00 00:00"}


@pytest.mark.parametrize("cron", [{}, {"cron": "0 3 * * *"}, {"cron": "0 * * * *"}])
def test_a_non_adjacent_period_keeps_its_duration(tmp_path, cron):
    check = load_scheduled_check(tmp_path, timezone="Europe/Berlin", last="2h", **cron)
    since, until = Period.from_check(check, datetime.fromisoformat("2027-03-28T03:00+02:00")).range_ms
    assert until - since == 7_200_000


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("0 */6 * * *", "2027-03-27T23:30+01:00", "00:00+0100 06:00+0200 12:00+0200"),
        ("0 */6 * * *", "2027-10-30T23:30+02:00", "00:00+0200 06:00+0100 12:00+0100"),
        ("30 2 * * *", "2027-03-27T12:00+01:00", "03:30+0200 02:30+0200"),
        ("0,30 2,3 * * *", "2027-10-31T01:00+02:00", "02:00+0200 02:30+0200 03:00+0100 03:30+0100"),
        ("*/30 * * * *", "2027-03-28T01:00+01:00", "01:30+0100 03:00+0200 03:30+0200 04:00+0200"),
        ("*/30 * * * *", "2027-10-31T01:45+02:00", "02:00+0200 02:30+0200 02:00+0100 02:30+0100 03:00+0100"),
    ],
)
def test_no_run_is_missed_or_duplicated(tmp_path, cron, start, expected):
    cron = load_scheduled_check(tmp_path, cron=cron, timezone="Europe/Berlin").cron
    times = [to_epoch_ms(datetime.fromisoformat(start))]
    for expected_time in expected.split():
        times.append(due_ms := cron.get_next_due_ms(times[-1]))
        assert f"{to_datetime(due_ms).astimezone(cron.zone):%H:%M%z}" == expected_time
        assert cron.get_next_due_ms(due_ms - 1) == cron.get_latest_due_ms(times[1], due_ms + 600_500) == due_ms
