import pytest
import toy

import fastexp
from fastexp.parity.rounding import Outcome
from fastexp.parity.values import Difference


def test_checking_every_part_leaves_training_bit_identical(cli):
    plain, checked = cli.toy().succeeded(), cli.toy("impl=checked").succeeded()
    assert checked.result()["weights_sha256"] == plain.result()["weights_sha256"]
    assert [step["loss"] for step in checked.steps()] == [step["loss"] for step in plain.steps()]
    checks = checked.result()["checks"]
    counts = {part: pair["checks"] for part, pair in checks["pairs"].items()}
    assert (counts, checks["steps"]) == (dict.fromkeys(["dataset", "loss", "model", "optimizer"], 6), [[1, 6]])


def test_translation_checked_equals_optimized_over_epochs_with_workers(cli):
    common = ["trainer.max_steps=12", "model.dropout=0.1"]
    checked = cli.nat(*common, "impl=checked", "trainer.workers=2").succeeded()
    assert checked.steps()[-1]["epoch"] > 1
    assert checked.result()["weights_sha256"] == cli.nat(*common).result()["weights_sha256"]


def test_check_every(cli):
    run = cli.nat("impl=checked", "check.every=3", "trainer.max_steps=8").succeeded()
    assert [step["step"] for step in run.steps() if "check" in step["time_s"]] == [1, 4, 7]
    assert "steps 1-7, one in every 3" in run.out


@pytest.mark.parametrize(
    ("faults", "component", "step", "words"),
    [
        (["loss.fault=scale", "loss.at=4"], "loss", 4, "output is"),
        (["loss.fault=nan_loss", "loss.at=2"], "loss", 2, "output is nan"),
        (["loss.fault=average", "loss.at=2"], "loss", 2, "after the call, average is"),
        (["loss.fault=scribble"], "loss", 1, "changes its inputs: afterwards input[1][0] is 0"),
        (
            ["optimizer._target_=toy.OtherMomentum", "optimizer.fault=true"],
            "optimizer",
            2,
            "the update of model.readout[",
        ),
        (["model.fault=frozen"], "model", 1, "the gradient of readout["),
        (["loss.fault=overwrite"], "loss", 1, "backward pass overwrites"),
        (["model.fault=start"], "model", 1, "the initial state_dict['readout']"),
        (["optimizer.fault=true"], "optimizer", 1, "the update of model.readout["),
        (["dataset.fault=true", "sampler=sequential", "sampler.batch_size=4"], "dataset", 4, "batch['targets'][1] is"),
    ],
)
def test_a_mismatch_names_component_step_and_element(cli, faults, component, step, words):
    run = cli.toy("impl=checked", *faults).refused(f"the {component} differ at step {step}", words)
    result = run.result()
    assert (result["status"], result["steps"]) == ("failed", step - 1)
    assert (result["checks"]["mismatch"]["component"], result["checks"]["mismatch"]["step"]) == (component, step)


@pytest.mark.parametrize(
    "faults",
    [
        ["loss.fault=scale"],
        ["model.fault=frozen"],
        ["model.fault=evaluation"],
        ["optimizer.fault=true"],
        ["dataset.fault=true"],
        ["dataset.fault=val"],
    ],
)
def test_the_saved_inputs_replay_the_mismatch(cli, faults):
    run = cli.toy("impl=checked", *faults).refused("fastexp.replay")
    assert fastexp.replay(run.folder / "mismatch.pt") == run.result()["checks"]["mismatch"]["difference"]


def test_replay_passes_once_the_code_is_fixed(cli, monkeypatch):
    run = cli.nat("sampler=faulty", "impl=checked").refused("sampler differ at step 3", "indices[0]")
    assert "indices[0]" in fastexp.replay(run.folder / "mismatch.pt")
    monkeypatch.delattr("planted.FaultySampler.__iter__")
    assert fastexp.replay(run.folder / "mismatch.pt") is None


def test_a_sampler_that_ends_its_epoch_early(cli):
    cli.nat("sampler=faulty", "sampler.fault=drop_last", "impl=checked", "trainer.max_steps=20").refused("epoch ends")


def test_the_tolerance_can_be_overridden(cli):
    cli.toy("loss.impl=checked", "loss.fault=scale", "check.rtol=0.02").succeeded()
    cli.toy("loss.impl=checked", "loss.gap=1e-5").succeeded()
    cli.toy("loss.impl=checked", "loss.gap=1e-5", "check.rtol=0", "check.atol=0").refused("loss differ at step 1")


def test_a_few_ties_are_counted_and_many_are_a_mismatch(cli, monkeypatch):
    def with_ties(steps):
        calls = iter(range(1, 101))
        tie = Outcome(tie=Difference("the gradient differs"))
        monkeypatch.setattr(
            "fastexp.parity.comparison.Comparison.compare", lambda *_, **__: tie if next(calls) in steps else Outcome()
        )
        return cli.toy("loss.impl=checked", "trainer.max_steps=100", "trainer.validate_every=100")

    assert with_ties({1, 2, 30, 40, 50}).succeeded().result()["checks"]["pairs"]["loss"]["ties"] == 5
    with_ties({1, 2, 30, 40, 50, 60}).refused("step 60", "too often for ties")


@pytest.mark.parametrize("every", [1, 2])
def test_state_in_plain_attributes_raises_no_alarm_and_is_not_disturbed(cli, every):
    warming = [
        "loss=plain",
        "loss._target_=toy.WarmingLoss",
        "optimizer._target_=toy.OtherMomentum",
        "schedule.decay=linear",
    ]
    checked = cli.toy(*warming, "impl=checked", f"check.every={every}").succeeded()
    assert checked.result()["weights_sha256"] == cli.toy(*warming).result()["weights_sha256"]


def test_a_pair_that_impl_does_not_reach_is_named(cli):
    run = cli.nat("impl=checked", "loss.impl=optimized", "optimizer=sgd").succeeded()
    assert "impl=checked does not reach the loss" in run.err
    for impl in ("reference", "checked"):
        cli.nat(f"impl={impl}", "~sampler.impl").refused(f"impl={impl} would not reach the sampler")


def test_a_wrong_constant_in_a_buffer_is_a_mismatch(cli):
    run = cli.toy("loss=weighted", "loss.impl=checked")
    run.refused("The two sides of the loss differ at step 1")


@pytest.mark.parametrize("every", [1, 2])
def test_state_in_submodules_and_plain_tensors_is_left_alone(cli, every):
    counting = ["loss=plain", "loss._target_=toy.CountingLoss"]
    checked = cli.toy(*counting, "loss.impl=checked", f"check.every={every}").succeeded()
    assert [step["loss"] for step in checked.steps()] == [step["loss"] for step in cli.toy(*counting).steps()]


@pytest.mark.parametrize(
    ("fault", "part"),
    [("model.fault=evaluation", "model"), ("model.fault=stays_training", "model"), ("dataset.fault=val", "dataset")],
)
def test_evaluation_is_checked(cli, fault, part):
    run = cli.toy("impl=checked", fault).refused(f"the {part} differ in evaluation on val, after step 3")
    mismatch = run.result()["checks"]["mismatch"]
    assert (mismatch["component"], mismatch["split"], mismatch["kind"]) == (part, "val", "value")


def test_a_small_fault_that_starts_between_two_full_checks_fails_the_screen(cli):
    for precision in ("float32", "bfloat16"):
        settings = ["trainer.max_steps=40", f"trainer.precision={precision}"]
        cli.toy("loss.impl=checked", "loss.fault=scale", "loss.at=30", *settings).refused("loss differ at step 30")


def test_a_mode_that_the_task_sets_holds_for_both_sides(cli, monkeypatch):
    forward = toy.Task.forward
    monkeypatch.setattr(toy.Task, "forward", lambda task, *a: task.model.norm.eval() and forward(task, *a))
    cli.toy("model.impl=checked").succeeded()
