import signal

# After SIGUSR1, a thread blocks in a C call without releasing the GIL, and the timer is reset to one second.
FREEZING_PROGRAM = """
import ctypes, signal, threading, time
from streamdq.cli import main
from streamdq.worker import watchdog

def hold_gil():
    watchdog.TIMEOUT_SECONDS = 1
    is_timer_reset.wait()
    ctypes.PyDLL(None).sleep(3600)

def set_timer(timeout_seconds, **options):
    original_set_timer(timeout_seconds, **options)
    if timeout_seconds == 1:
        is_timer_reset.set()

is_timer_reset = threading.Event()
original_set_timer, watchdog.faulthandler.dump_traceback_later = watchdog.faulthandler.dump_traceback_later, set_timer
signal.signal(signal.SIGUSR1, lambda *_: threading.Thread(target=hold_gil).start())
main()
"""


def test_a_worker_logs_its_stacks_and_exits_if_a_blocked_call_holds_the_gil(environment):
    gate = environment.create_gate("fields: {id: {min: 0}}")
    worker = environment.start_worker(gate, program=("-c", FREEZING_PROGRAM, "run"))
    worker.wait_until_listening()
    worker.send_signal(signal.SIGUSR1)
    assert worker.wait_for_exit() == 1
    stacks = worker.read_log().partition("\nTimeout (0:00:01)!\n")[2]
    assert "in run_forever" in stacks and "in hold_gil" in stacks
