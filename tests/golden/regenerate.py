"""Regenerates the golden files: python -m tests.golden.regenerate CHECKOUT [--stored]"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.golden.support import GOLDEN_DIRECTORY, REPOSITORY


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout that is installed in its own .venv")
    parser.add_argument("--stored", action="store_true", help="also recapture the stored data; only for release 0.1.0")
    arguments = parser.parse_args()
    variables = {
        "GOLDEN_CHECKOUT": str(arguments.checkout.absolute()),
        "GOLDEN_UPDATE": "expected,stored" if arguments.stored else "expected",
    }
    # test_stored_data.py reads the fixture that test_running_gate.py captures.
    paths = [GOLDEN_DIRECTORY / f"test_{name}.py" for name in ("offline", "running_gate", "stored_data")]
    return subprocess.call([sys.executable, "-m", "pytest", *paths], cwd=REPOSITORY, env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main())
