"""The runs behind a profile: one for time and one for memory, and those that tell in which phase a gain lies."""

import bisect
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from fastexp.ab.processes import Failed, Record, Running, Script, Workspace
from fastexp.ab.recorder.settings import SAMPLING_FILE, ProfilePlan, RecorderSettings
from fastexp.profiling import memory, times
from fastexp.profiling.loop import Loop
from fastexp.profiling.sampler import Sampler, Samples
from fastexp.profiling.summary import Memory, Profile
from fastexp.support.memory import MIB, peak_rss_mb
from fastexp.support.secrets import masked

WATCH_EVERY_S, MOST_POINTS = 0.1, 300
GROWTH_STEPS, MOST_TRACKED_STEPS, SETTLING_STEPS = 8, 500, 3
NAMED_SHARE = 0.2


def profile_time(
    script: Script, space: Workspace, py_spy: str, n_steps: int | None, seconds: float
) -> tuple[Profile, int, int]:
    """Return the profile, the number of steps that the script has been seen to take, and the step of its peak."""
    settings, began = RecorderSettings(profile=ProfilePlan(n_steps, seconds, os.getpid())), time.time()
    record: Record = {}
    with Running(script, f"The timed run of {script.name}", space, settings) as run, ExitStack() as stack:
        sampler: Sampler | None = stack.enter_context(Sampler(py_spy, run.keeper.pid))
        curves = stack.enter_context(_watching_memory(run.keeper.pid, record))
        early: Samples = {}
        late: Samples = {}
        for _, news in run.records(n_steps or 1 + seconds / space.timeout_s):
            record |= news
            if "started" in news and sampler:
                early, sampler = sampler.stop(), None
            elif "window" in news:
                sampler = stack.enter_context(Sampler(py_spy, record["pid"], **news["window"]))
                (run.folder / SAMPLING_FILE).touch()
            elif "spans" in news and sampler:
                late, sampler = sampler.stop(), None
            if news.get("was_cut"):  # Else its exit status is still to come.
                break
        startup_s, late = record.get("started", time.time()) - began, sampler.stop() if sampler else late
        charges = times.in_startup(startup_s, record.get("pid"), record.get("sites", {}), early or late)
        if record.get("n_timed"):
            charges |= times.in_steps(record, late)
        held, peak_step = _resident(dict(curves), record, began)
        profile = Profile(masked(script.command), run.cwd, held)
        profile.add_times(record, charges, times.loading_share(record, late))
    n_seen = len(record.get("ends", ()))
    if "started" not in record:
        profile.notes.append("No training step was seen: no backward pass, and no update of a torch optimizer.")
    elif not n_seen:
        profile.notes.append("Its steps are not timed, since it ended without running Python's exit handlers.")
    elif not profile.steps:
        profile.notes.append(f"It took only {n_seen} step(s), and the first three are not timed.")
    if record.get("n_ranks", 1) > 1:
        profile.notes.append(f"This is the first of {record['n_ranks']} ranks.")
    return profile, n_seen, peak_step


@contextmanager
def _watching_memory(root: int, record: Record) -> Iterator[dict[int, list[tuple[float, float, float]]]]:
    """Yield each process's times, resident sizes and peaks so far, as they come in, until one is known to train."""
    curves: dict[int, list[tuple[float, float, float]]] = {}
    stopped = threading.Event()

    def watch() -> None:
        processes: list[psutil.Process] = []
        while True:
            with suppress(psutil.Error):
                if "pid" in record:
                    processes = [psutil.Process(record["pid"])]
                else:
                    processes = psutil.Process(root).children(recursive=True)
            for process in processes:
                with suppress(psutil.Error, OSError):
                    point = time.time(), process.memory_info().rss / MIB, peak_rss_mb(process.pid)
                    curves.setdefault(process.pid, []).append(point)
            if stopped.wait(WATCH_EVERY_S):
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield curves
    finally:
        stopped.set()
        thread.join()


def _resident(curves: dict[int, list[tuple[float, float, float]]], record: Record, began: float) -> tuple[Memory, int]:
    pid = record.get("pid") or max(curves, key=lambda pid: max(peak for *_, peak in curves[pid]), default=0)
    curve, workers_mb, ends = list(curves.get(pid, ())), 0.0, record.get("ends", [])
    with suppress(psutil.Error):
        if ends:
            curve.append((time.time(), psutil.Process(pid).memory_info().rss / MIB, peak_rss_mb(pid)))
            workers_mb = sum(x.memory_full_info().uss for x in psutil.Process(pid).children(recursive=True)) / MIB
    peak_mb = max((peak for *_, peak in curve), default=0)
    moment = next((moment for moment, _, peak in curve if peak >= 0.98 * peak_mb), began)
    step = bisect.bisect(ends, moment - WATCH_EVERY_S) + 1
    when = f"after {moment - began:.1f} s"
    if ends:
        when = (
            "in start-up" if step == 1 else "after the last step" if step > len(ends) else f"from about step {step:,}"
        )
    # A peak between two looks shows only in the high-water mark.
    points = [(round(t - began, 2), round(peak if t == moment else rss, 1)) for t, rss, peak in curve]
    kept = [x for k, x in enumerate(points) if k % (len(points) // MOST_POINTS + 1) == 0 or curve[k][0] == moment]
    return Memory(peak_mb, when, workers_mb, rss_mb_by_second=kept), min(step, len(ends))


def add_memory(profile: Profile, script: Script, space: Workspace, n_seen: int, peak_step: int) -> None:
    """Run the script again under memray, which would have distorted its times."""
    spec = find_spec("memray")
    site = Path(spec.origin if spec and spec.origin else __file__).parents[1]
    growth_steps = min(max(n_seen - SETTLING_STEPS, 0) // 4, GROWTH_STEPS)
    n_steps = min(max(peak_step + 1, SETTLING_STEPS), n_seen - 4 * growth_steps, MOST_TRACKED_STEPS)
    plan = ProfilePlan(n_steps, memray_in=str(site), growth_steps=growth_steps)
    record: Record = {}
    with Running(script, f"The memory run of {script.name}", space, RecorderSettings(profile=plan)) as run:
        for _, news in run.records(n_steps + 4 * growth_steps or 1):
            record |= news
            if "growing" in news:
                break
        loop, profile.root = Loop(record.get("sites", {})), run.cwd
        held = memory.at_peak(run.folder, record.get("pid"), loop)
        leak = (
            memory.leak(run.folder, record["pid"], loop, growth_steps, record["growing"])
            if "growing" in record
            else None
        )
        is_on_gpu = profile.memory.peak_device_mb is not None
        profile.add_memory(Counter() if is_on_gpu else held, leak)
    if is_on_gpu:
        profile.notes.append("On a GPU the peak has no lines, since CUDA reserves far more host memory than it uses.")
    elif not held:
        profile.notes.append("Memory has no lines. For those, the script needs the same Python release as fastexp.")
    elif n_seen and not growth_steps:
        profile.notes.append("It took too few steps to show a leak.")


def where_the_gain_lies(
    scripts: Sequence[Script], step_s: Sequence[float], n_steps: int, space: Workspace
) -> list[str]:
    """Return a sentence, from one more run of each. The hooks cost a little, so the timed runs do not have them."""
    sides = []
    for script, seconds in zip(scripts, step_s, strict=True):
        settings = RecorderSettings(profile=ProfilePlan(n_steps))
        with suppress(Failed), Running(script, f"Phases of {script.name}", space, settings) as run:
            spans: Record = next((record["spans"] for _, record in run.records(n_steps) if "spans" in record), {})
            phases = times.phases_by_clock({span: s for span, s in spans.items() if span != "evaluation"})
            # The machine drifts from run to run, so only their shares are used.
            sides += [{phase: seconds * s / sum(phases.values()) for phase, s in phases.items()}] if phases else []
    if len(sides) < 2:
        return []
    changes: dict[str, float] = {}
    for phase in {**sides[0], **sides[1]}:
        # Without a DataLoader, nothing marks where a batch is made.
        is_unclear = phase in ("data", "loss", "rest") and not all("data" in side for side in sides)
        name = "data, loss and the rest" if is_unclear else "the rest" if phase == "rest" else phase
        changes[name] = changes.get(name, 0) + sides[1].get(phase, 0) - sides[0].get(phase, 0)
    whole = step_s[1] - step_s[0]
    named = sorted(
        (name for name in changes if changes[name] / whole > NAMED_SHARE), key=lambda name: -abs(changes[name])
    )
    parts = "; ".join(f"{name} ({1e3 * changes[name]:+.3g} ms a step)" for name in named)
    return [f"The {'gain' if whole < 0 else 'slowdown'} lies in: {parts}."] if named else []
