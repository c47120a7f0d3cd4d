"""The targets that fail a campaign."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.campaign.faults import flush_redis, kill_worker
from tests.campaign.report import CampaignResult, find_missed_targets
from tests.campaign.schedule import FaultRound


@pytest.mark.parametrize(
    ("faults", "recovery_seconds", "is_missed"),
    [
        ([kill_worker], 25, False),
        ([kill_worker], 26, True),
        ([flush_redis, kill_worker], 90, False),
        ([flush_redis, kill_worker], 91, True),
    ],
)
def test_a_slow_recovery_misses_its_target(faults, recovery_seconds, is_missed):
    result = CampaignResult(recoveries=[(FaultRound(faults, 0), recovery_seconds)])
    assert bool(find_missed_targets(result)) == is_missed


@pytest.mark.parametrize(("final_mb", "is_missed"), [(239, False), (241, True)])
def test_memory_growth_after_the_first_fifth_misses_its_target(final_mb, is_missed):
    worker_mb = [100] * 200 + [200] * 700 + [final_mb] * 100
    result = CampaignResult(memory_samples=list(enumerate(worker_mb)))
    assert bool(find_missed_targets(result)) == is_missed


def test_the_campaign_imports_nothing_from_streamdq():
    program = "import sys, tests.campaign.__main__; assert 'streamdq' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)
