"""The `streamdq` command. Subcommands import their dependencies when they run, which keeps `--help` fast."""

import gc
import os
import sys
import traceback
from typing import NoReturn

import click

from streamdq.cli.commands.audit import audit
from streamdq.cli.commands.backtest import backtest
from streamdq.cli.commands.check import check
from streamdq.cli.commands.compare import compare
from streamdq.cli.commands.control import actions, override, pause, resume, silence
from streamdq.cli.commands.demo import demo
from streamdq.cli.commands.doctor import doctor
from streamdq.cli.commands.incidents import incidents
from streamdq.cli.commands.lint import lint
from streamdq.cli.commands.profile import profile
from streamdq.cli.commands.quarantine import quarantine
from streamdq.cli.commands.replay import replay_records
from streamdq.cli.commands.run import run
from streamdq.cli.commands.scheduled import runs, trigger
from streamdq.cli.commands.suggest import suggest
from streamdq.cli.commands.test import test
from streamdq.cli.commands.traffic import traffic
from streamdq.core.errors import StreamdqError

_OFFLINE_COMMANDS = [backtest, check, compare, demo, lint, profile, suggest, test]
_GATE_COMMANDS = [audit, doctor, incidents, quarantine, replay_records, run, runs, traffic, trigger]
_CONTROL_COMMANDS = [actions, override, pause, resume, silence]


@click.group(
    commands=_OFFLINE_COMMANDS + _GATE_COMMANDS + _CONTROL_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="streamdq")
def streamdq() -> None:
    """A data-quality gate for Kafka: good records to a clean topic, bad ones to quarantine, exactly once.

    Exit status: 0 on success, and 2 if an error stopped the command. The help of a command lists any other cases.
    """


def main() -> None:
    # A batch is too small to benefit from thread pools, and idle pools cost memory and start-up time.
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(500_000)  # records have no reference cycles, so frequent collections would only cost time
    try:
        sys.exit(streamdq.main(prog_name="streamdq", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _exit_with_error(error.format_message())
    except click.Abort:
        _exit_with_error("interrupted")
    except (StreamdqError, OSError) as error:
        _exit_with_error(str(error))
    except Exception:
        traceback.print_exc()
        sys.exit(2)  # Python would exit with 1, which means that the data failed


def _exit_with_error(message: str) -> NoReturn:
    click.echo(f"streamdq: {' '.join(message.splitlines())}", err=True)
    sys.exit(2)
