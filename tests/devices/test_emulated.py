"""Runs the device suite on the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["not without_float64", "without_float64"])
def test_the_device_suite_passes_on_the_emulator(chosen):
    suite = Path(__file__).with_name("test_devices.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        suite,
        "-k",
        chosen,
        "-q",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
    ]
    run = subprocess.run(command, env=os.environ | {"FAIRMETA_EMULATED": "1"}, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout[-6000:]
