import signal
import subprocess
import sys

LATE_SIGNAL = """
import atexit, signal
from passopt.termination import clean_up_on
clean_up_on(signal.SIGTERM)
atexit.register(signal.raise_signal, signal.SIGTERM)
"""


def test_a_signal_during_shutdown_ends_the_process_with_no_traceback():
    done = subprocess.run([sys.executable, "-c", LATE_SIGNAL], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")
