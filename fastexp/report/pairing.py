"""Which runs are compared with which."""

from collections import defaultdict

from fastexp.report.runs import Run, differences
from fastexp.support.config_keys import get_key


def pair_up(runs: list[Run], *, both_named: bool = False) -> list[tuple[Run, Run]]:
    """(baseline, candidate) pairs. Runs that differ only in their `sides` form a group, compared with its baseline.

    A run that is alone in its group is paired, to be called incomparable, only where a comparison was plainly meant:
    with another lone run of another `impl`, or when `both_named` says that the user named just these two.
    """
    groups: list[list[Run]] = []
    by_settings: dict[str, list[list[Run]]] = defaultdict(list)
    for run in runs:
        if group := next((group for group in by_settings[run.group] if not differences(group[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
            by_settings[run.group].append(groups[-1])
    pairs = [pair for group in groups for pair in _across_commits(group)]

    lone = sorted((group[0] for group in groups if len(group) == 1), key=_references, reverse=True)
    for k, candidate in enumerate(lone):
        if baselines := [run for run in lone[:k] if both_named or differing_parts(run, candidate)]:
            pairs.append((min(baselines, key=lambda run: len(differences(run, candidate))), candidate))
    return sorted(pairs, key=lambda pair: runs.index(pair[1]))


def differing_parts(a: Run, b: Run) -> list[str]:
    return [part for part, side in a.sides.items() if b.sides.get(part, side) != side]


def _references(run: Run) -> tuple[int, int, bool]:
    sides, impls = list(run.sides.values()), list(run.impls.values())
    return sides.count("reference"), -impls.count("checked"), run.config["impl"] == "reference"


def _across_commits(group: list[Run]) -> list[tuple[Run, Run]]:
    """The runs of each commit among themselves, and each with its like in the first commit."""
    first, *later = (
        [run for run in group if run.commit == commit] for commit in dict.fromkeys(run.commit for run in group)
    )
    pairs = [pair for runs in (first, *later) for pair in _within(runs)]
    for runs in later:
        likes = [(old, new) for new in runs for old in [run for run in first if run.impls == new.impls][:1]]
        pairs += likes or _within([first[0], runs[0]])
    return pairs


def _within(group: list[Run]) -> list[tuple[Run, Run]]:
    """The baseline has the first value of `compare.over`, and then the most reference implementations.

    Of several such runs, a candidate gets the one with its own threads, workers and hardware.
    """
    over = group[0].config["compare"].get("over")
    firsts = [run for run in group if not over or get_key(run.config, over) == get_key(group[0].config, over)]
    most = max(map(_references, firsts))
    baselines = sorted((run for run in firsts if _references(run) == most), key=lambda run: not run.finished)
    candidates = [run for run in group if run not in baselines]
    if not candidates:
        return [(baselines[0], run) for run in baselines[1:]]
    pairs = [(max(baselines, key=lambda other: other.machine == run.machine), run) for run in candidates]
    unused = [run for run in baselines[1:] if all(run is not baseline for baseline, _ in pairs)]
    return pairs + [(baselines[0], run) for run in unused]
