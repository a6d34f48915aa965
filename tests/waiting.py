"""For tests that watch real processes."""

import os
import time

import pytest

posix_only = pytest.mark.skipif(os.name != "posix", reason="It sends signals.")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
