"""`fastexp.ab` on a script that trains on the GPU."""

import pytest
from ab.test_verdicts import ALONE, judge  # noqa: F401

from fastexp.ab.processes import Running, Script, workspace
from fastexp.ab.recorder.settings import RecorderSettings


@pytest.mark.parametrize(
    ("a", "b", "name"),
    [("dropout", "dropout autocast", "equivalent"), ("dropout", "dropout accumulate tanh", "different")],
)
def test_verdicts(judge, gpu, a, b, name):  # noqa: F811
    verdict = judge(f"{gpu} {a}", f"{gpu} {b}")
    assert verdict.name == name, verdict.reason


@pytest.mark.parametrize(
    ("b", "name"), [("tf32_flag", "equivalent"), ("tf32_everywhere no_double", "equivalent"), ("graph", "unsettled")]
)
def test_cudas_settings(judge, cuda, card, b, name):  # noqa: F811
    verdict = judge("cuda", f"cuda {b}")
    assert verdict.name == name, verdict.reason


def test_the_clock_reads_events_and_never_waits_between_steps(cuda, card, tmp_path):
    with workspace(tmp_path / "logs", 120, allows_writes=True) as space:
        script = Script("A", f"{ALONE} cuda never_waits", tmp_path)
        with Running(script, "timed", space, RecorderSettings(n_ticks=4)) as run:
            _, record = next(run.records())
    first, second, third = (round(1e3 * x, 6) for x in record["times"][1:])
    assert second - first == third - second == int(third - second) > 0  # Whole milliseconds, as the card counts.
    assert record["device"] == "pretended"
