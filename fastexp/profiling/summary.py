"""A profile as plain data, which `profile.json` holds, and what it advises."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastexp.profiling import source
from fastexp.profiling.loop import AFTERWARDS, PHASES, Loop
from fastexp.profiling.memory import Leak
from fastexp.profiling.stacks import Frame, as_stack
from fastexp.profiling.times import FIRST_STEP, IMPORTS, STARTUP, Charges
from fastexp.support.memory import MIB
from fastexp.support.secrets import masked

MOST_LINES, MOST_CHARACTERS = 50, 160
FEWEST_SECONDS = 1
STARVED_SHARE, UNFUSED_SHARE, IDLE_SHARE = 0.2, 0.1, 0.2


@dataclass
class Place:
    file: str
    line: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class TimedLine(Place):
    step_s: float
    once_s: float
    """In start-up, or after the last step."""
    phases: list[str]
    """From the one in which it takes longest."""


@dataclass
class HoldingLine(Place):
    mb: float
    kind: str


@dataclass
class Memory:
    peak_mb: float
    peak_when: str = ""
    workers_mb: float = 0
    peak_device_mb: float | None = None
    kinds: dict[str, float] = field(default_factory=dict)
    lines: list[HoldingLine] = field(default_factory=list)
    leak_mb_a_step: float | None = None
    leak_lines: dict[str, Place] = field(default_factory=dict)
    """"kept by" and "allocated by", as far as they are known."""
    rss_mb_by_second: list[tuple[float, float]] = field(default_factory=list)


@dataclass
class Profile:
    command: str
    root: Path
    """Files are named from here."""
    memory: Memory
    startup_s: float = 0
    """Until the first step."""
    imports_s: float = 0
    first_step_s: float = 0
    afterwards_s: float = 0
    steps: int = 0
    step_s: float = 0
    phases: dict[str, float] = field(default_factory=dict)
    """Seconds a step."""
    lines: list[TimedLine] = field(default_factory=list)
    """From the one that took longest in all."""
    device_idle_s: float | None = None
    waits: list[Place] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def _fields(self, frame: Frame) -> tuple[str, int, str, str]:
        path = Path(frame.file)
        name = path.relative_to(self.root) if path.is_relative_to(self.root) else Path(*path.parts[-2:])
        file = frame.file.rpartition("-packages/")[2] if "-packages/" in frame.file else name.as_posix()
        return file, frame.line, frame.function, masked(source.text(frame))[:MOST_CHARACTERS]

    def add_times(self, record: Mapping[str, Any], charges: Charges, loading_share: float = 0) -> None:
        self.steps, totals = record.get("n_timed", 0), Counter[str]()
        by_line: dict[Frame, Any] = defaultdict(Counter)
        for (phase, frame), seconds in charges.items():
            totals[phase] += seconds  # type: ignore[assignment]
            if frame:
                by_line[frame][phase] += seconds
        self.startup_s, self.imports_s = totals[STARTUP] + totals[IMPORTS], totals[IMPORTS]
        self.first_step_s, self.afterwards_s = totals[FIRST_STEP], totals[AFTERWARDS]
        self.phases = {phase: totals[phase] / self.steps for phase in PHASES if self.steps}
        self.step_s = sum(self.phases.values())
        for frame, own in sorted(by_line.items(), key=lambda item: -item[1].total())[:MOST_LINES]:
            once_s = own[STARTUP] + own[AFTERWARDS]
            phases = [phase for phase, seconds in own.most_common() if seconds > 0.15 * own.total()]
            step_s = max(own.total() - once_s, 0) / max(self.steps, 1)
            self.lines.append(TimedLine(*self._fields(frame), step_s, once_s, phases))
        self.memory.peak_device_mb = record.get("peak_device_mb")
        if record.get("busy_s") and self.steps:
            self.device_idle_s = max(self.step_s - self.phases["evaluation"] - record["busy_s"], 0)
            places = dict.fromkeys(Loop(record["sites"]).place(as_stack(stack)) for stack, _ in record["waits"])
            self.waits = [Place(*self._fields(frame)) for frame in places]
        if 0 < self.steps * self.step_s < FEWEST_SECONDS:
            self.notes.append("These steps gave few samples, so the lines are rough. Profile more of them.")
        if self.steps:
            self._advise(record, loading_share)

    def _advise(self, record: Mapping[str, Any], loading_share: float) -> None:
        if "workers" in record and min(loading_share, self.phases["data"] / self.step_s) > STARVED_SHARE:
            cause = f"Its {record['workers']} worker(s) cannot keep up" if record["workers"] else "It has no workers"
            self.advice.append(f"The DataLoader starves the step. {cause}. With cores to spare, raise num_workers.")
        if "unfused" in record and record["spans"].get("optimizer", 0) / self.steps > UNFUSED_SHARE * self.step_s:
            self.advice.append(f"{record['unfused']} is not fused. Pass fused=True.")
        if self.waits and (self.device_idle_s or 0) > IDLE_SHARE * self.step_s:
            self.advice.append("The GPU idles, and the host waits for it in each step. Read values less often.")

    def add_memory(self, held: Counter[tuple[str, Frame | None]], leak: Leak | None) -> None:
        kinds, lines, main_kind = Counter[str](), Counter[Frame](), dict[Frame, str]()
        for (kind, frame), n_bytes in held.most_common():
            kinds[kind] += n_bytes
            if frame:
                lines[frame] += n_bytes
                main_kind.setdefault(frame, kind)
        self.memory.kinds = {kind: n_bytes / MIB for kind, n_bytes in kinds.most_common()}
        # A copy is as large as its original, and the later of the two is the one to avoid.
        largest = max(lines.values(), default=0)
        order = sorted(
            lines, key=lambda x: (lines[x] < 0.95 * largest, not _copies(x) or lines[x] < 0.95 * largest, -lines[x])
        )
        self.memory.lines = [HoldingLine(*self._fields(x), lines[x] / MIB, main_kind[x]) for x in order[:MOST_LINES]]
        if leak:
            self.memory.leak_mb_a_step = leak.bytes_a_step / MIB
            roles = {"kept by": leak.kept_by, "allocated by": leak.allocated_by}
            self.memory.leak_lines = {role: Place(*self._fields(frame)) for role, frame in roles.items() if frame}
            if leak.graphs_kept_by:
                place = Place(*self._fields(leak.graphs_kept_by))
                self.advice.append(f"{place} keeps tensors with their graphs. Use .item() or .detach().")


def _copies(frame: Frame) -> bool:
    return any(
        word in source.text(frame) for word in ("concat", "stack(", "cat(", "array(", "tensor(", "copy(", "astype(")
    )
