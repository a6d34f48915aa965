"""How well `fastexp profile` finds delays of known size."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import slow_script
from benchmarks.scorecard import Scorecard, main


def run(card: Scorecard) -> None:
    for fault, loader in (("delays", "a DataLoader"), ("delays_by_hand", "batches made by hand")):
        with tempfile.TemporaryDirectory() as name:
            script = shlex.join([sys.executable, slow_script.__file__, fault])
            options = "--no-memory", "--allow-writes", "--output", name
            subprocess.run([sys.executable, "-m", "fastexp.profile", script, *options], check=True, capture_output=True)
            profile = json.loads(Path(name, "profile.json").read_text())
        total = sum(slow_script.DELAYS_MS.values())
        errors = [profile["phases"][x] / profile["step_s"] - ms / total for x, ms in slow_script.DELAYS_MS.items()]
        card.figure(
            f"The largest error in a phase's share, with {loader}", 100 * max(map(abs, errors)), " points", at_most=5
        )


if __name__ == "__main__":
    main(run)
