"""Runs `streamdq`, and kills it after its second transaction has claimed ids and written records, before the commit."""

import itertools
import os
import signal

from streamdq.cli import main
from streamdq.infra.kafka.writer import Writer

original_commit = Writer.commit_transaction
commit_counter = itertools.count(1)


def kill_on_second_commit(writer):
    if next(commit_counter) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return original_commit(writer)


Writer.commit_transaction = kill_on_second_commit
main()
