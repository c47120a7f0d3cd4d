"""Run `streamdq run` and signal the process when its first batch reaches METHOD.

Arguments: SIGNAL METHOD TOPOLOGY_PATH...
"""

import os
import signal
import sys

from streamdq.cli import main
from streamdq.gate.session import GateSession


def build_signal_program(signal_number, method_name):
    """Return the `program` for `start_worker`. `method_name` is `evaluate_batch`, or a method of `Writer`."""
    return __file__, signal_number.name, method_name


def _install_signal_hook(method_name, signal_number):
    """Patch only the gate's own pipeline or writer, because the monitor leader writes and commits too."""
    process_work = GateSession.process_work

    def patch_on_first_batch(session, fetched):
        if len(fetched.batch):  # an empty batch only advances offsets
            GateSession.process_work = process_work
            target = session.pipeline if method_name == "evaluate_batch" else session._clients.writer
            _patch_to_signal_once(target, method_name, signal_number)
        process_work(session, fetched)

    GateSession.process_work = patch_on_first_batch


def _patch_to_signal_once(target, method_name, signal_number):
    original_method = getattr(target, method_name)

    def send_signal_and_call(*arguments):
        setattr(target, method_name, original_method)
        os.kill(os.getpid(), signal_number)
        return original_method(*arguments)

    setattr(target, method_name, send_signal_and_call)


if __name__ == "__main__":
    _install_signal_hook(sys.argv[2], signal.Signals[sys.argv[1]])
    sys.argv[1:3] = ["run"]
    main()
