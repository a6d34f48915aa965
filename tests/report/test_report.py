"""Pairing, verdicts and speed-ups."""

import pytest

from fastexp.report import story
from fastexp.report.report import compare_folders
from fastexp.report.terminal import show


def pairs(folder):
    return {(p.baseline.folder.path.name, p.candidate.folder.path.name): p for p in compare_folders([folder]).pairs}


def checks(mismatch=None):
    return {"pairs": {"loss": {"checks": 20, "ties": 0}}, "every": 1, "steps": [[1, 20]], "mismatch": mismatch}


def test_the_speed_up_leaves_out_the_warm_up(make_run, tmp_path):
    make_run("a", "reference", [3.0] * 20)
    make_run("b", "optimized", [100.0] + [1.0] * 19)
    speedup = pairs(tmp_path)["a", "b"].speedup
    assert (speedup.low, speedup.median, speedup.high) == pytest.approx((3 / 1.15, 3, 3 * 1.15))


def test_the_interval_over_seeds_is_students(make_run, tmp_path):
    for seed, seconds in enumerate([1.0, 2.0, 4.0]):
        make_run(f"a{seed}", "reference", [seconds] * 20, seed=seed)
        make_run(f"b{seed}", "optimized", seed=seed)
    speedup = pairs(tmp_path)["a1", "b1"].speedup
    margin = 2 ** (4.3027 / 3**0.5)
    assert (speedup.low, speedup.median, speedup.high) == pytest.approx((2 / margin, 2, 2 * margin), rel=1e-3)


def test_too_few_steps_give_no_speed_up(make_run, tmp_path):
    make_run("a", "reference", [1.0, 1.0])
    make_run("b", "optimized", [1.0, 1.0])
    assert pairs(tmp_path)["a", "b"].speedup is None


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
    flags = {names: pair.flags for names, pair in pairs(tmp_path).items()}
    assert flags == {("b", "c"): [], ("a", "d"): ["The runs differ in trainer.threads."]}


def test_overlapping_jobs_are_flagged(make_run, tmp_path):
    make_run("a", "reference", started=0, ended=10)
    make_run("b", "optimized", started=9, ended=12)
    assert "overlapped" in pairs(tmp_path)["a", "b"].flags[0]


@pytest.mark.parametrize(("load", "flags"), [(None, 0), (0.03, 0), (0.45, 1)])
def test_other_load_is_flagged(make_run, tmp_path, load, flags):
    make_run("a", "reference", other_load=load)
    make_run("b", "optimized", other_load=0.01)
    assert [flag[:23] for flag in pairs(tmp_path)["a", "b"].flags] == ["Other programs took 45%"] * flags


def test_memory_is_given_with_and_without_libraries(make_run, tmp_path):
    make_run("a", "reference", peak_rss_mb=500, libraries_mb=300)
    make_run("b", "optimized", peak_rss_mb=540, libraries_mb=390)
    assert story.in_full(pairs(tmp_path)["a", "b"]).endswith("by +40 MiB, and without libraries by -50 MiB.")
    make_run("b", "optimized", peak_rss_mb=540)
    assert story.in_full(pairs(tmp_path)["a", "b"]).endswith("Peak memory changes by +40 MiB.")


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


def test_curves_alone_pass_only_where_no_checked_job_was_due(make_run, tmp_path):
    make_run("a", "reference")
    make_run("b", "optimized")
    verdict = pairs(tmp_path)["a", "b"].verdict
    assert (verdict.name, "only curves were compared" in verdict.reason) == ("equivalent", True)
    assert compare_folders([tmp_path], needs_checks=True).pairs[0].verdict.name == "unsettled"
    make_run("c", "checked", status="failed", error="out of memory", checks=checks())
    assert pairs(tmp_path)["a", "b"].verdict.name == "unsettled"


def test_runs_are_identical_only_if_their_evaluation_is(make_run, tmp_path):
    for name, impl, digest in [("a", "reference", "x"), ("b", "optimized", "x"), ("c", "optimized", "y")]:
        make_run(name, impl, weights_sha256="same", evaluation_digests={"val": digest})
    assert [pair.verdict.name for pair in pairs(tmp_path).values()] == ["identical", "equivalent"]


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
