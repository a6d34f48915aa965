"""Pairing, verdicts and speed-ups."""

import json
from functools import partial

import pytest

from fastexp.report.terminal import show
from fastexp.runs.comparison import NO_RACE_FLAG, compare_folders


def pairs(folder):
    return {(p.baseline.folder.path.name, p.candidate.folder.path.name): p for p in compare_folders([folder]).pairs}


def checks(mismatch=None):
    return {"pairs": {"loss": {"checks": 20, "ties": 0}}, "every": 1, "steps": [[1, 20]], "mismatch": mismatch}


def test_without_a_race_the_times_are_shown_and_no_speed_up_is_claimed(make_run, tmp_path):
    make_run("a", "reference", [3.0] * 20)
    make_run("b", "optimized", [100.0] + [1.0] * 19)
    pair = pairs(tmp_path)["a", "b"]
    assert (pair.speedup, pair.flags) == (None, [NO_RACE_FLAG])
    assert (pair.baseline.step_s, pair.candidate.step_s, pair.candidate.samples_per_s) == (3, 1, 8)


def test_the_interval_is_students_over_the_rounds_of_one_race_for_all_seeds(make_run, add_race, tmp_path):
    for seed in range(2):
        make_run(f"a{seed}", "reference", seed=seed)
        make_run(f"b{seed}", "optimized", seed=seed)
    add_race("a0", "b0", [[1, 1], [6, 3], [4, 1]])
    speedup = pairs(tmp_path)["a1", "b1"].speedup
    margin = 2 ** (4.3027 / 3**0.5)
    assert (speedup.low, speedup.median, speedup.high) == pytest.approx((2 / margin, 2, 2 * margin), rel=1e-3)


@pytest.mark.parametrize("spoil", ["rerun", "[[1, 0], [1, 1]]", "[[2, 1]]", '"text"', "[[1], [2]]"])
def test_a_race_of_other_runs_or_a_damaged_one_claims_nothing(make_run, add_race, tmp_path, spoil):
    make_run("a", "reference", started=0, ended=1)
    make_run("b", "optimized", started=1, ended=2)
    add_race("a", "b", [[2, 1], [2.1, 1]] if spoil == "rerun" else json.loads(spoil))
    if spoil == "rerun":
        assert pairs(tmp_path)["a", "b"].speedup
        make_run("a", "reference", started=3, ended=4)
    assert pairs(tmp_path)["a", "b"].speedup is None


def test_whole_runs_that_contradict_their_race_widen_its_interval(make_run, add_race, tmp_path):
    make_run("a", "reference", [1.0] * 60)
    add = partial(add_race, "a", "b", [[1.01, 1], [1, 1.01]])
    for late_s, n_flags in [(1.0, 0), (9.0, 1)]:
        make_run("b", "optimized", [1.0] * 40 + [late_s] * 20)
        add()
        pair = pairs(tmp_path)["a", "b"]
        assert (len(pair.flags), pair.speedup.low < 0.3) == (n_flags, bool(n_flags))


def test_a_gain_outside_the_step_is_named(make_run, add_race, tmp_path):
    make_run("a", "reference", peak_rss_mb=2000, prepare={"time_s": 9, "peak_rss_mb": 1})
    for costs, gains in [({}, ["preparation", "memory"]), ({"peak_rss_mb": 1900}, ["preparation"])]:
        make_run("b", "optimized", **costs)
        add_race("a", "b", [[1.01, 1], [1, 1.01]])
        assert f"The gain is in {' and '.join(gains)}, not in the step." in pairs(tmp_path)["a", "b"].in_full()


def test_the_baseline_has_the_most_reference_parts(make_run, tmp_path):
    make_run("a", "optimized", sampler="reference")
    make_run("b", "reference", sampler="reference")
    make_run("c", "optimized")
    assert list(pairs(tmp_path)) == [("b", "a"), ("b", "c")]


def test_like_threads_are_paired_and_unlike_ones_flagged(make_run, tmp_path):
    for name, impl, threads in [
        ("a", "reference", 1),
        ("b", "reference", 2),
        ("c", "optimized", 2),
        ("d", "optimized", 4),
    ]:
        make_run(name, impl, threads=threads)
    flags = {names: pair.flags[:-1] for names, pair in pairs(tmp_path).items()}
    assert flags == {("b", "c"): [], ("a", "d"): ["The runs differ in trainer.threads."]}


def test_overlapping_jobs_are_flagged(make_run, tmp_path):
    make_run("a", "reference", started=0, ended=10)
    make_run("b", "optimized", started=9, ended=12)
    assert "overlapped" in pairs(tmp_path)["a", "b"].flags[0]


@pytest.mark.parametrize(("load", "flags"), [(None, 0), (0.03, 0), (0.45, 1)])
def test_other_load_is_flagged(make_run, tmp_path, load, flags):
    make_run("a", "reference", other_load=load)
    make_run("b", "optimized", other_load=0.01)
    assert [flag[:23] for flag in pairs(tmp_path)["a", "b"].flags[:-1]] == ["Other programs took 45%"] * flags


def test_memory_is_given_with_and_without_libraries(make_run, tmp_path):
    make_run("a", "reference", peak_rss_mb=500, libraries_mb=300)
    make_run("b", "optimized", peak_rss_mb=540, libraries_mb=390)
    assert pairs(tmp_path)["a", "b"].in_full().endswith("by +40 MiB, and without libraries by -50 MiB.")
    make_run("b", "optimized", peak_rss_mb=540)
    assert pairs(tmp_path)["a", "b"].in_full().endswith("Peak memory changes by +40 MiB.")


def test_a_shorter_run_has_other_batches(make_run, tmp_path):
    make_run("a", "reference")
    make_run("b", "optimized", [1.0] * 19)
    verdict = pairs(tmp_path)["a", "b"].verdict
    assert (verdict.name, verdict.step) == ("different", 20)


def test_a_checked_run_of_other_code_settles_nothing(make_run, tmp_path):
    drifting = [1.0] * 10 + [2.0] * 10
    make_run("a", "reference")
    make_run("b", "optimized", losses=drifting)
    make_run("c", "checked", checks=checks())
    assert pairs(tmp_path)["a", "b"].verdict.name == "unsettled"
    make_run("d", "checked", losses=drifting, checks=checks())
    assert pairs(tmp_path)["a", "b"].verdict.name == "equivalent"


def test_curves_alone_settle_nothing(make_run, tmp_path):
    make_run("a", "reference")
    make_run("b", "optimized")
    assert pairs(tmp_path)["a", "b"].verdict.name == "unsettled"
    make_run("c", "checked", status="failed", error="out of memory", checks=checks())
    assert pairs(tmp_path)["a", "b"].verdict.name == "unsettled"


def test_runs_are_identical_only_if_their_evaluation_is(make_run, tmp_path):
    for name, impl, digest in [("a", "reference", "x"), ("b", "optimized", "x"), ("c", "optimized", "y")]:
        make_run(name, impl, weights_sha256="same", evaluation_digests={"val": digest})
    assert [pair.verdict.name for pair in pairs(tmp_path).values()] == ["identical", "unsettled"]


def test_a_mismatch_outweighs_curves_that_agree(make_run, tmp_path):
    make_run("a", "reference")
    make_run("b", "optimized")
    make_run("c", "checked", status="failed", checks=checks({"component": "loss", "step": 3, "difference": "x"}))
    assert pairs(tmp_path)["a", "b"].verdict.name == "different"


def test_users_text_is_not_markup(make_run, tmp_path, capsys):
    make_run("a", "reference", overrides=["x=[bold]:smile:"])
    make_run("b", "optimized", status="failed", error="[/red] broke")
    show(compare_folders([tmp_path]))
    out = capsys.readouterr().out
    assert "x=[bold]:smile:" in out
    assert "[/red] broke" in out


def test_scores_that_differ_where_evaluation_was_not_checked_are_no_pass(make_run, tmp_path):
    make_run("a", "reference", scores=[0.9])
    seen = checks()
    seen["pairs"]["model"] = {"checks": 20, "ties": 0, "evaluation_checks": 0}
    make_run("c", "checked", checks=seen)
    for score, verdict in [(0.9001, "equivalent"), (0.5, "unsettled")]:
        make_run("b", "optimized", scores=[score])
        assert pairs(tmp_path)["a", "b"].verdict.name == verdict


def test_a_sweep_without_a_plan_misses_only_a_side_that_no_launch_made(make_run, tmp_path):
    line = ["python", "-m", "fastexp.train", "-m", "loss.impl=reference,optimized"]
    make_run("b", "optimized", overrides=["loss.impl=optimized"], command_line=line)
    assert [run.result["status"] for run in compare_folders([tmp_path]).runs] == ["finished", "missing"]
    make_run("a", "reference", overrides=["loss.impl=reference", "trainer.workers=0"])
    assert [run.result["status"] for run in compare_folders([tmp_path]).runs] == ["finished"] * 2
