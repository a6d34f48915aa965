import re
import shlex
import shutil

import pytest

BOTH = ("-m", "impl=reference,optimized")
LOSS = ("-m", "loss.impl=reference,optimized")
# A gap far below the tolerance, and a rate at which the toy model is chaotic.
DRIFTING = (
    "loss.gap=2e-6",
    "optimizer.lr=1.5",
    "trainer.clip_norm=2",
    "trainer.max_steps=150",
    "trainer.validate_every=150",
)


def test_the_built_in_pairs_are_equivalent(cli):
    sweep = cli.nat(*BOTH, "trainer.max_steps=8").succeeded()
    pair = sweep.pair
    assert (pair["baseline"], pair["candidate"], pair["verdict"]) == ("0", "1", "equivalent")
    assert 0 < pair["resolution"] < 0.01
    said = " ".join(sweep.out.split())  # Lines may break anywhere.
    assert [word for word in ["equivalent", "samples/s", "backward", "data MiB", "val/bleu"] if word not in said] == []


def test_the_two_samplers_are_identical(cli):
    sweep = cli.nat("-m", "sampler.impl=optimized,reference").succeeded()
    assert (sweep.pair["verdict"], sweep.pair["baseline"]) == ("identical", "1")
    assert "Pairs varied: sampler. Not varied: model, loss." in sweep.out


def test_a_fault_in_evaluation_alone_is_different(cli):
    pair = cli.toy("-m", "model.impl=reference,optimized", "model.fault=evaluation").pair
    assert (pair["verdict"], pair["component"]) == ("different", "model")


def test_dropout_left_on_in_decoding_is_different(cli):
    model = ["model._target_=planted.DropoutLeftOn", "model.impl=reference,optimized"]
    pair = cli.nat("-m", *model).pair
    assert (pair["verdict"], pair["component"]) == ("different", "model")
    assert "differs in evaluation" in pair["reason"]


def test_curves_that_agree_are_backed_by_a_short_checked_job(cli):
    sweep = cli.toy("-m", "model.impl=reference,optimized", "trainer.max_steps=30").succeeded()
    assert sweep.pair["verdict"] == "equivalent"
    assert "on equal inputs, both sides agree at steps 1-10 and 31-40" in sweep.pair["reason"]
    assert sweep.result("1/settle")["checks"]["pairs"]["model"]["evaluation_checks"] == 2


@pytest.mark.slow
def test_weight_decay_that_float32_rounds_away_fails_its_check(cli):
    """The two runs are then equal bit for bit, so only a checked run can tell."""
    adamw = ["-m", "optimizer=toy", "optimizer._target_=toy.AdamW", "optimizer.lr=1e-6"]
    adamw.append("optimizer.impl=reference,optimized")
    assert cli.nat(*adamw).succeeded().result("1/settle")["status"] == "finished"
    assert cli.nat(*adamw, "optimizer.fault=true").refused("another formula").pair["verdict"] == "different"


def test_a_bit_identical_sweep_is_unsettled_until_its_check_has_run(cli):
    sweep = cli.toy(*LOSS).succeeded()
    assert sweep.pair["verdict"] == "identical"
    shutil.rmtree(sweep.folder / "1/settle")
    assert (cli.run("compare", sweep.folder).code, sweep.pair["verdict"]) == (3, "unsettled")


def test_a_sweep_of_impl_that_reaches_no_part_is_refused(cli):
    fixed = [f"{part}.impl=reference" for part in ("dataset", "model", "loss", "optimizer")]
    sweep = cli.toy(*BOTH, *fixed, "sampler=shuffle").refused("Sweeping impl would vary nothing")
    assert not list(sweep.folder.glob("*/result.json"))
    runs = [cli.toy(f"impl={impl}", *fixed, "sampler=shuffle").folder for impl in ("reference", "optimized")]
    assert cli.run("compare", *runs).code == 3


def test_weight_decay_that_no_curve_shows_is_different(cli):
    adamw = [
        "-m",
        "optimizer=toy",
        "optimizer._target_=toy.AdamW",
        "optimizer.lr=1e-3",
        "optimizer.impl=reference,optimized",
    ]
    assert cli.nat(*adamw).succeeded().pair["verdict"] in ("identical", "equivalent")
    pair = cli.nat(*adamw, "optimizer.fault=true").pair
    assert (pair["verdict"], pair["component"], pair["step"]) == ("different", "optimizer", 1)
    assert "the update of model." in pair["reason"]


def test_without_settling_curves_that_agree_are_unsettled(cli):
    unchecked = cli.toy("-m", "model.impl=reference,optimized", "compare.settle=false")
    assert (unchecked.code, unchecked.pair["verdict"]) == (3, "unsettled")
    assert not (unchecked.folder / "1/settle").exists()


def test_a_first_gradient_that_differs_is_no_rounding(cli):
    """The model is right on equal inputs, but its extra draw changes the task's dropout."""
    pair = cli.toy("-m", "model.impl=reference,optimized", "model.fault=draw", "+task.dropout=0.5").pair
    assert (pair["verdict"], pair["component"], pair["step"]) == ("different", "model", 1)


def test_a_job_that_is_refused_fails_the_sweep_but_not_the_others(cli):
    plain = "sampler=shuffle", "model.impl=reference"
    sweep = cli.nat("-m", "loss=cross_entropy,axe", *plain, "impl=checked").refused("1 job(s) were refused")
    assert sweep.result("1")["status"] == "finished"


def test_a_users_right_rewrite_passes(cli):
    sweep = cli.nat("-m", "loss=plain", "loss.impl=reference,optimized,checked").succeeded()
    assert [(pair["baseline"], pair["verdict"]) for pair in sweep.pairs] == [("0", "equivalent")] * 2


@pytest.mark.parametrize(
    ("planted", "component", "step"),
    [
        (["loss=leading_blanks", "loss.delta=0.5"], "loss", 1),
        (["loss=large_gradient"], "loss", 1),
        (["sampler=faulty"], "sampler", 3),
    ],
)
def test_planted_bugs_are_different(cli, planted, component, step):
    sweep = cli.nat(*BOTH, *planted)
    pair = sweep.pair
    assert (sweep.code, pair["verdict"], pair["component"], pair["step"]) == (1, "different", component, step)
    assert f"step {step}" in pair["reason"]
    assert component in pair["reason"]
    assert pair["speedup"] is None


def test_a_mismatch_in_a_checked_job_is_different(cli):
    pair = cli.toy("-m", "loss.impl=reference,checked", "loss.fault=scale", "loss.at=5").pair
    assert (pair["verdict"], pair["step"]) == ("different", 5)


def test_drift_is_settled_by_a_checked_job_that_is_no_entry(cli):
    sweep = cli.toy(*LOSS, *DRIFTING).succeeded()
    assert sweep.pair["verdict"] == "equivalent"
    assert all(words in sweep.pair["reason"] for words in ["drift from step", "steps 1-150"])
    assert sweep.result("1/settle")["weights_sha256"] == sweep.result("1")["weights_sha256"]


def test_unsettled_drift_prints_the_command_that_settles_it(cli):
    folder = cli.folder / "a, b=é"
    sweep = cli.toy(*LOSS, *DRIFTING, "compare.settle=false", f"hydra.sweep.dir='{folder}'")
    sweep.folder = folder
    assert (sweep.code, sweep.pair["verdict"]) == (3, "unsettled")
    command = sweep.out.partition("python -m fastexp.train ")[2].splitlines()[0]
    cli.run("train", *shlex.split(command)).succeeded()
    cli.run("compare", folder).succeeded()
    assert sweep.pair["verdict"] == "equivalent"


@pytest.mark.slow
def test_a_short_settling_job_also_checks_the_trained_weights(cli):
    def settle(*faults):
        common = ["trainer.max_steps=400", "trainer.validate_every=400", "optimizer.lr=0.002", "compare.budget_s=0"]
        common.append("trainer.device=cpu")  # With another device's dropout, the loss falls at another step.
        # The tolerance lets the gap through, while the curves part at once.
        return cli.toy(*LOSS, *common, "loss.gap=5e-4", "check.rtol=1e-3", *faults)

    reason = settle().succeeded().pair["reason"]
    assert "steps 1-101 and 401-500" in reason
    assert "within check.rtol=0.001" in reason
    pair = settle("loss.fault=once_trained", "loss.at=3").pair
    assert pair["verdict"] == "different"
    assert pair["step"] > 400


def test_a_failed_job_makes_its_pair_incomparable_and_the_rest_go_on(cli):
    sweep = cli.toy("-m", "loss.fault=raise,null", "loss.impl=reference,optimized")
    assert sweep.code == 3
    assert [pair["verdict"] for pair in sweep.pairs] == ["incomparable", "identical"]
    assert "KeyError" in sweep.pairs[0]["reason"]


def test_a_sweep_of_other_keys_ends_with_metrics_and_no_verdict(cli):
    sweep = cli.nat("-m", "loss=axe,cross_entropy").succeeded()
    assert sweep.pairs == []
    assert all(word in sweep.out for word in ["loss=axe", "loss=cross_entropy", "val/bleu"])


def test_each_seed_is_compared_with_its_own(cli):
    pairs = cli.toy(*LOSS, "seed=0,1,2").succeeded().pairs
    assert [(pair["baseline"], pair["candidate"]) for pair in pairs] == [("0", "3"), ("1", "4"), ("2", "5")]


@pytest.mark.parametrize(
    ("change", "named"), [("seed=1", "seed"), ("dataset.name=other", "data"), ("optimizer.lr=0.01", "lr")]
)
def test_compare_says_what_else_differs(cli, change, named):
    a, b = cli.toy("impl=reference"), cli.toy(change)
    compared = cli.run("compare", a.folder, b.folder, "--output", cli.folder / "out")
    compared.folder = cli.folder / "out"
    assert (compared.code, compared.pair["verdict"], compared.pair["baseline"]) == (3, "incomparable", "../run0")
    assert named in compared.pair["reason"]


def test_compare_needs_no_torch_and_follows_a_moved_sweep(cli):
    moved = cli.toy(*LOSS, *DRIFTING).folder.rename(cli.folder / "moved")
    compared = cli.run("compare", moved, fresh=True, env={"PYTHONPROFILEIMPORTTIME": "1"}).succeeded()
    assert "equivalent" in compared.out
    assert "| torch" not in compared.err


def test_compare_refuses_what_is_no_whole_run(cli):
    cli.run("compare", "absent").refused("absent is not a folder")
    cli.run("compare", cli.folder).refused("holds no training run")
    run = cli.toy()
    (run.folder / "steps.jsonl").write_text("")
    cli.run("compare", run.folder).refused("has 0 of the run's 6 steps")
    (run.folder / "steps.jsonl").write_text("{}\n")
    cli.run("compare", run.folder).refused("line 1 is damaged")
    (run.folder / "result.json").write_text('{"format": 1}')
    cli.run("compare", run.folder).refused("result.json is damaged")
    (run.folder / "result.json").write_text('{"format": 99}')
    cli.run("compare", run.folder).refused("format 99", "Upgrade")
    (run.folder / "run.yaml").unlink()
    cli.run("compare", run.folder).refused("run.yaml")


def test_a_sweep_is_brief_fits_the_terminal_and_ends_with_its_verdict(cli):
    sweep = cli.seld("-m", "impl=reference,optimized").succeeded()
    assert "Step 4:" not in sweep.err
    assert "Step 4:" in (sweep.folder / "0/train.log").read_text(encoding="utf-8")
    assert max(len(line) for line in sweep.out.splitlines() if str(sweep.folder) not in line) <= 100
    assert "MB" not in sweep.out
    ending = " ".join(sweep.out.rpartition("\n\n")[2].split())
    assert ending.startswith("Run 1 impl=optimized against run 0 impl=reference")
    assert re.search(
        r"(identical|equivalent): the same, .* Peak memory changes by \S+ MiB, .*and without libraries by \S+ MiB\.$",
        ending,
    )


@pytest.mark.slow
def test_the_page_names_the_data_the_model_the_batch_and_the_warnings(cli):
    sweep = cli.criteo("-m", "impl=reference,optimized", "trainer.average_best=3").succeeded()
    page, n_parameters = (sweep.folder / "report.html").read_text(encoding="utf-8"), sweep.result("1")["n_parameters"]
    assert "Data: 12,000 train, 2,000 val, 2,000 test items of synthetic demo data" in page
    assert f"Model: fastexp.models.DLRM, with {n_parameters:,} parameters" in page
    assert "4 steps with a mean batch of 128 items" in page
    assert "Warning: trainer.average_best is 3" in page
