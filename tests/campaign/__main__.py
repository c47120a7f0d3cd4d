"""Run three workers under load and faults, then check every record. Exits with 1 on a violation or a missed target."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.campaign.faults import FAULT_SPECS
from tests.campaign.report import find_missed_targets, format_report
from tests.campaign.run import CampaignOptions, run_campaign
from tests.services import ServiceUnavailableError


def parse_options():
    faults_by_name = {fault.__name__: fault for fault in FAULT_SPECS}
    parser = argparse.ArgumentParser(
        "python -m tests.campaign", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--faults", dest="fault_count", type=int)
    parser.add_argument("--records", dest="record_count", type=int)
    parser.add_argument("--seconds", dest="duration_seconds", type=int, help="the duration of the load")
    parser.add_argument("--seed", type=int, help="for the records, and the faults' order and durations")
    parser.add_argument("--only", nargs="+", choices=faults_by_name, default=faults_by_name, help="the fault types")
    parser.add_argument("--skip", nargs="+", choices=faults_by_name, default=(), metavar="TYPE", help="types to omit")
    parser.add_argument("--quick", dest="is_quick", action="store_true", help="use one broker and shortened timings")
    arguments = vars(parser.parse_args())
    selected_names = set(arguments.pop("only")) - set(arguments.pop("skip"))
    if not selected_names:
        parser.error("--skip omits every fault type")
    fault_types = tuple(fault for name, fault in faults_by_name.items() if name in selected_names)
    options = CampaignOptions(fault_types=fault_types, **arguments)
    if not (
        0 <= options.fault_count <= 400
        and 1000 <= options.record_count <= 100_000_000
        and 0 <= options.duration_seconds <= 7200
    ):
        parser.error("--faults must be 0 to 400, --records 1,000 to 100,000,000, and --seconds 0 to 7,200")
    return options


def main():
    options = parse_options()
    output_directory = Path(tempfile.mkdtemp(prefix="streamdq-campaign-"))
    print(f"Worker logs and memory.csv are kept in {output_directory}", flush=True)
    try:
        result = run_campaign(output_directory, options)
    except ServiceUnavailableError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    print(format_report(result))
    sys.exit(bool(result.findings or find_missed_targets(result)))


if __name__ == "__main__":
    main()
