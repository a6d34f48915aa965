"""Small checkpoints, exporting, evaluating, and the functions for a notebook."""

import json
import shutil
import sys
from pathlib import Path

import own as users
import pytest
import torch
from safetensors.torch import load_file

import fastexp
from fastexp.engine import checkpoints

ADAPTED = {"model": {"_target_": "own.Adapted"}}


def write_base(seed):
    torch.manual_seed(seed)
    torch.save(torch.nn.Linear(4, 60_000).state_dict(), "base.pt")


def test_checkpoints_leave_out_the_frozen_weights_that_can_be_rebuilt(cli, own):
    write_base(0)
    whole = own("trainer.max_steps=4", "trainer.save_frozen=true", **ADAPTED).succeeded()
    run = own("trainer.max_steps=2", **ADAPTED).succeeded()
    assert "Training 15 of 300,035 weights" in run.out + run.err
    saved = checkpoints.load(run.folder / "checkpoints/best.pt")
    assert {name.split(".")[1] for name in saved["weights"]} == {"random", "head"}
    own(f"init_from={run.folder}", "trainer.max_steps=1", **ADAPTED).succeeded()

    write_base(1)
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=4").refused("other values for base.weight")
    with pytest.raises(fastexp.InputError, match="leaves out frozen weights"):
        fastexp.load(run.folder)
    expected = fastexp.load(whole.folder, checkpoint="last").state_dict()
    write_base(0)
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=4").succeeded()
    torch.testing.assert_close(fastexp.load(run.folder, checkpoint="last").state_dict(), expected, rtol=0, atol=0)


def test_a_weight_that_thaws_is_saved(own):
    write_base(0)
    keys = ["trainer.max_steps=6", "trainer.validate_every=2", "trainer.average_best=3"]
    run = own(*keys, callbacks={"thaw": {"_target_": "own.Unfreeze"}}, **ADAPTED).succeeded()
    assert not fastexp.load(run.folder, checkpoint="last").base.weight.equal(torch.load("base.pt")["weight"])
    assert fastexp.load(run.folder / "checkpoints/step-2.pt").base.weight.equal(torch.load("base.pt")["weight"])


def test_a_plain_model_is_exported_as_safetensors(cli, own):
    run = own("trainer.ema=0.5").succeeded()
    for _ in range(2):
        cli.run("export", run.folder, "--output", "out").succeeded()
    torch.testing.assert_close(load_file("out/model.safetensors"), dict(fastexp.load(run.folder).state_dict()))
    Path("out/model.safetensors").write_text("mine")
    cli.run("export", run.folder, "--output", "out").refused("--overwrite")
    assert Path("out/model.safetensors").read_text() == "mine"
    cli.run("export", run.folder, "--output", "other", "--merge").refused("PEFT")


@pytest.mark.slow
def test_peft_and_transformers_load_their_exports(cli, own):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=5000, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(base := cli.folder / "base")
    data, ids = {split: {"_target_": "own.Tokens"} for split in ("train", "val")}, torch.arange(6)[None]
    load = transformers.AutoModelForCausalLM.from_pretrained
    for trains_norm in (False, True):
        model = {"_target_": "own.lora", "name": str(base), "trains_norm": trains_norm}
        run = own("optimizer.lr=0.05", "trainer.ema=0.5", dataset=data, model=model, loss=None).succeeded()
        assert (run.folder / "checkpoints/last.pt").stat().st_size < 100_000
        expected = fastexp.load(run.folder)(ids).logits
        assert not torch.allclose(expected, load(base)(ids).logits, atol=1e-3)
        exported = cli.run("export", run.folder, "--output", "adapter")
        if trains_norm:
            exported.refused("ln_f.weight", "--merge")
        else:
            assert exported.succeeded()
            assert peft.PeftModel.from_pretrained(load(base), "adapter")(ids).logits.equal(expected)
        cli.run("export", run.folder, "--output", "adapter", "--merge").refused("holds another model")
        cli.run("export", run.folder, "--output", "whole", "--merge").succeeded()
        torch.testing.assert_close(load("whole")(ids).logits, expected)


def test_a_run_is_evaluated_on_other_data(cli, own):
    run = own("trainer.ema=0.5").succeeded()
    assert (
        json.loads(cli.run("evaluate", run.folder, "--device", "cpu").succeeded().out.splitlines()[-1])
        == run.result()["metrics"]
    )
    Path("other.yaml").write_text("_target_: own.ByClass")
    data = users.ByClass()
    loss = torch.nn.functional.cross_entropy(fastexp.load(run.folder)(data.rows), data.targets).item()
    for word in ("other.yaml", "dataset.test._target_=own.ByClass"):
        scores = json.loads(cli.run("evaluate", run.folder, word).succeeded().out.splitlines()[-1])
        assert scores["test/loss"] == pytest.approx(loss)
    cli.run("evaluate", run.folder, "--split", "test").refused("no test split")
    cli.run("evaluate", run.folder, "seed=1").refused("seed=1")


@pytest.mark.parametrize("workload", ["nat", "seld", "clips", "criteo"])
def test_evaluating_a_built_in_workload_gives_its_own_scores(cli, workload):
    run = getattr(cli, workload)("trainer.max_steps=2").succeeded()
    scores = json.loads(cli.run("evaluate", run.folder, "--split", "val").succeeded().out.splitlines()[-1])
    assert scores == {name: value for name, value in run.result()["metrics"].items() if name.startswith("val/")}
    if workload == "criteo":
        cli.run("evaluate", run.folder, "dataset.limit=500").refused("the model would misread it")
    if workload == "clips":
        cli.run("evaluate", run.folder, "dataset.demo_classes=3").succeeded()
        cli.run("evaluate", run.folder, "dataset.hop_ms=20").refused("the model would misread it")


def test_run_trains_a_notebooks_own_class(cli, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Net", users.Net, raising=False)
    data = [f"+dataset.{split}._target_=own.Points" for split in ("train", "val")]
    words = ["dataset=torch", *data, "+model._target_=__main__.Net", "loss._target_=torch.nn.CrossEntropyLoss"]
    result = fastexp.run([*words, "trainer.max_steps=3"])
    assert (result["status"], result["steps"]) == ("finished", 3)
    assert type(model := fastexp.load(result)) is users.Net
    assert not model.training
    shutil.rmtree(result["folder"])
    with pytest.raises(fastexp.InputError, match="There is no"):
        fastexp.load(result)
    for mistake, message in [("trainer.max_step=3", "Did you mean"), ("optimizer.lr=1e38", "non-finite|overflow")]:
        with pytest.raises(fastexp.InputError, match=message):
            fastexp.run([*words, mistake])


def test_run_returns_a_sweeps_verdicts(cli):
    line = "-m dataset=criteo impl=reference,optimized trainer.max_steps=2 trainer.isolate=false compare.race=false"
    assert fastexp.run(line)["pairs"][0]["verdict"] in ("identical", "equivalent")
