"""A short campaign: every fault type once, on one broker. It checks guarantees, but no time or memory target.

`make faults` runs it. It is not named test_*.py, since it would add two minutes to every run.
"""

import pytest

from tests.campaign.faults import FAULT_SPECS
from tests.campaign.report import format_report
from tests.campaign.run import CampaignOptions, run_campaign
from tests.services import ServiceUnavailableError

RECORD_COUNT = 40_000
SEED = 9  # with this seed the freeze exceeds the session timeout


@pytest.mark.services
@pytest.mark.timeout(600)
def test_delivery_guarantees_hold_under_every_fault_type(tmp_path):
    options = CampaignOptions(len(FAULT_SPECS), RECORD_COUNT, duration_seconds=0, seed=SEED, is_quick=True)
    try:
        result = run_campaign(tmp_path, options)
    except ServiceUnavailableError as error:
        pytest.skip(str(error))
    print(format_report(result))
    assert result.findings == []
    assert {fault for fault_round, _ in result.recoveries for fault in fault_round.faults} == set(FAULT_SPECS)
    assert sum(result.record_counts.values()) == RECORD_COUNT
    assert all(result.sent_counts.values())
