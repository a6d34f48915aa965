"""Profiles for the terminal, as a page, and as JSON."""

import re
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from fastexp.profiling.loop import PHASES
from fastexp.profiling.summary import Memory, Profile, TimedLine
from fastexp.report.page import line_chart, render
from fastexp.report.terminal import WIDTH
from fastexp.support.files import atomic_write, to_json
from fastexp.support.outputs import replacing
from fastexp.support.rendering import TextTable
from fastexp.support.terminal import printable

FILES = ("profile.json", "profile.html")
FORMAT = 1
TIME_LINES, MEMORY_LINES, CHANGED_LINES = 6, 3, 6
LEAST_SHARE = 0.01


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if abs(seconds) >= 1 else f"{1e3 * seconds:.3g} ms"


def size(mb: float) -> str:
    return f"{mb:,.0f} MiB" if abs(mb) >= 10 else f"{mb:.2g} MiB" if abs(mb) >= 1 else f"{1024 * mb:.0f} KiB"


def worth(profile: Profile, step_s: float) -> str:
    """Return the speed-up of a step if so much of it took no time."""
    left = 1 - step_s / profile.step_s
    return f"{1 / left:.2f}x" if left > 0.1 else f"{1 / left:.0f}x" if left > 0.01 else "100x+"


def time_sentences(profile: Profile) -> list[str]:
    found = []
    if profile.startup_s:
        what = "Start-up" if profile.first_step_s or profile.steps else "The run"
        once = {"The first step": profile.first_step_s, "After the last step": profile.afterwards_s}
        rest = "".join(f" {name}: {duration(seconds)}." for name, seconds in once.items() if seconds > 0.1)
        found.append(f"{what}: {duration(profile.startup_s)}, of which imports {duration(profile.imports_s)}.{rest}")
    if profile.steps:
        shares = ", ".join(
            f"{phase} {s / profile.step_s:.0%}" for phase, s in profile.phases.items() if s or phase != "evaluation"
        )
        without = "" if profile.phases["evaluation"] else " without an evaluation"
        found.append(f"A step: {duration(profile.step_s)}, the mean of {profile.steps:,}{without}.")
        found.append(f"Its phases: {shares}.")
    if profile.device_idle_s is not None:
        waits = f" The host waits for it at {', '.join(map(str, profile.waits[:4]))}." if profile.waits else ""
        idle_s = profile.device_idle_s
        found += [f"The GPU idles for {idle_s / profile.step_s:.0%} of it (at most {worth(profile, idle_s)}).{waits}"]
    return found


def time_table(profile: Profile) -> TextTable:
    total, rows = profile.startup_s + profile.steps * profile.step_s, []
    for line in profile.lines:
        if line.once_s + profile.steps * line.step_s < LEAST_SHARE * total:
            break
        cost, gain = duration(line.once_s), "once"
        if profile.steps * line.step_s > line.once_s:
            cost, gain = f"{line.step_s / profile.step_s:.0%}", worth(profile, line.step_s)
        rows.append([cost, gain, "+".join(line.phases[:2]), str(line), line.code])
    return TextTable(["time", "at most", "phase", "line", ""], rows, 5)


def memory_sentences(profile: Profile) -> list[str]:
    memory = profile.memory
    parts = [f"Peak memory: {size(memory.peak_mb)} {memory.peak_when}".strip()]
    parts += [f"{size(memory.workers_mb)} more in workers"] * (memory.workers_mb >= 1)
    parts += [f"{size(memory.peak_device_mb)} on the GPU"] if memory.peak_device_mb else []
    kinds = ", ".join(f"{kind} {size(mb)}" for kind, mb in memory.kinds.items() if mb >= LEAST_SHARE * memory.peak_mb)
    leak = "" if memory.leak_mb_a_step is None else f"A leak: {size(memory.leak_mb_a_step)} a step. "
    return [leak + ", and ".join(parts) + (f". Allocated: {kinds}." if kinds else ".")]


def memory_table(profile: Profile) -> TextTable:
    memory = profile.memory
    leaking = {str(x): ["", "", f"leak, {role}", str(x), x.code] for role, x in reversed(memory.leak_lines.items())}
    lines = [line for line in memory.lines if line.mb >= LEAST_SHARE * memory.peak_mb]
    rows = [[size(x.mb), f"-{min(x.mb / memory.peak_mb, 1):.0%}", x.kind, str(x), x.code] for x in lines]
    return TextTable(["held", "at most", "kind", "line", ""], [*reversed(leaking.values()), *rows], 5)


def differences(a: Profile, b: Profile) -> tuple[TextTable, TextTable]:
    """Return B against A by phase, and by line. Lines are matched by their text, since an edit moves them."""

    def row(name: str, before: float, after: float, show: Callable[[float], str] = duration) -> list[str]:
        return [name, show(before), show(after), ("+" if after > before else "") + show(after - before)]

    phases = [row("start-up", a.startup_s, b.startup_s)]
    if a.steps and b.steps:
        phases += [row(name, a.phases[name], b.phases[name]) for name in PHASES if a.phases[name] or b.phases[name]]
        phases += [row("a step", a.step_s, b.step_s)]
    phases += [row("peak memory", a.memory.peak_mb, b.memory.peak_mb, size)]

    shown: dict[tuple[str, bool], TimedLine] = {}
    costs: list[Counter[tuple[str, bool]]] = [Counter(), Counter()]
    for profile, own in zip((a, b), costs, strict=True):
        for line in profile.lines:
            for is_once, seconds in ((True, line.once_s), (False, line.step_s)):
                own[line.code or str(line), is_once] += seconds  # type: ignore[assignment]
                shown.setdefault((line.code or str(line), is_once), line)
    n_steps = min(a.steps, b.steps)
    changes = {key: abs(costs[1][key] - costs[0][key]) * (1 if key[1] else n_steps) for key in shown}
    lines = []
    for key in sorted(filter(changes.get, changes), key=lambda key: -changes[key]):
        lines.append([*row(f"{shown[key]}{', once' * key[1]}", costs[0][key], costs[1][key]), shown[key].code])
    return TextTable(["", "A", "B", "change"], phases), TextTable(["line", "A", "B", "change", ""], lines, 5)


def as_text(profiles: Sequence[Profile]) -> str:
    """Return about twenty lines."""
    if len(profiles) == 2:
        phases, lines = differences(*profiles)
        leaks = [
            f"{name} leaks {size(x.memory.leak_mb_a_step)} a step."
            for name, x in zip("AB", profiles, strict=True)
            if x.memory.leak_mb_a_step
        ]
        notes = dict.fromkeys(note for profile in profiles for note in profile.notes)
        blocks = [*_rows(phases, len(phases.rows)), *_rows(lines, CHANGED_LINES), *_prose([*leaks, *notes])]
    else:
        (profile,) = profiles
        time = [*_prose(time_sentences(profile)), *_rows(time_table(profile), TIME_LINES)]
        memory = [*_prose(memory_sentences(profile)), *_rows(memory_table(profile), MEMORY_LINES)]
        blocks = memory + time if _is_big(profile.memory) else time + memory
        blocks += _prose([*profile.advice, *profile.notes])
    return printable("\n".join(blocks))


def _is_big(memory: Memory) -> bool:
    """Return whether there is a leak, or arrays hold most of the peak."""
    return memory.leak_mb_a_step is not None or memory.kinds.get("arrays", 0) > memory.peak_mb / 2


def _prose(sentences: Sequence[str]) -> list[str]:
    return [
        textwrap.fill(x, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        for x in sentences
    ]


def _rows(table: TextTable, most: int) -> list[str]:
    """Return the first rows, each on one line. Code is cut off, where `TextTable.print` would fold it."""
    rows = [[re.sub(r"^[^/]+/.*/(?=[^/]+:\d+(, once)?$)", "…/", cell) for cell in row] for row in table.rows[:most]]
    widths = [max(map(len, column)) for column in zip(table.headers, *rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in ([table.headers, *rows] if rows else [])]
    return [line if len(line) <= WIDTH else line[: WIDTH - 1] + "…" for line in lines]


def write(profiles: Sequence[Profile], folder: Path, next_command: str = "") -> None:
    records = [{key: value for key, value in asdict(profile).items() if key != "root"} for profile in profiles]
    content = records[0] if len(records) == 1 else dict(zip("AB", records, strict=True))
    names = "AB" if len(profiles) == 2 else [""]
    curves = {
        name: np.array(x.memory.rss_mb_by_second).reshape(-1, 2).T for name, x in zip(names, profiles, strict=True)
    }
    chart = line_chart("Resident memory (MiB)", "seconds", {k: (x, y) for k, (x, y) in curves.items()}, from_zero=True)
    page = render(
        "profile.html",
        printable,
        profiles=dict(zip(names, profiles, strict=True)),
        differences=differences(*profiles) if len(profiles) == 2 else (),
        slowest=max(profile.step_s for profile in profiles),
        phases=PHASES,
        memory_charts=[chart] if chart else [],
        next_command=next_command,
        **{
            function.__name__: function
            for function in (time_sentences, time_table, memory_sentences, memory_table, duration)
        },
    )
    paths = [folder / name for name in FILES]
    with replacing(*paths):
        for path, text in zip(paths, (to_json({"format": FORMAT} | content, indent=2) + "\n", page), strict=True):
            with atomic_write(path, follow_link=False) as file:
                file.write(text.encode(errors="backslashreplace"))
