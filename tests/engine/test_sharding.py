"""trainer.shard. One rank runs in this process; more are real processes, and slow."""

import json
import pickle
import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from fastexp.engine import checkpoints, shards
from fastexp.engine.shards import Block, Shards

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="It needs FSDP2's handling of unused weights.")
needs_torchrec = pytest.mark.skipif(not find_spec("torchrec"), reason="It needs the extra torchrec.")
SHARDED, TWO = "trainer.shard=true", "trainer.ranks=2"
SWEEP = "-m", "trainer.shard=false,true", "compare.over=trainer.shard"


@pytest.fixture
def cli(cli, monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "sharded.py", cli.folder)
    monkeypatch.syspath_prepend(cli.folder)
    yield cli
    if torch.distributed.is_initialized():  # After a run that was refused.
        torch.distributed.destroy_process_group()


@pytest.fixture
def clicks(cli):
    # The last batch has three rows, which one rank takes, and the validation split is one batch.
    small = "trainer.device=cpu", "dataset.limit=643", "dataset.frequency_threshold=1"
    return lambda *arguments: cli.criteo(*small, *arguments)


@pytest.fixture
def tagger(cli):
    return lambda *arguments: cli.train("experiment=tagger", *arguments)


def weights(run, which="last"):
    return dict(checkpoints.load(run.folder / f"checkpoints/{which}.pt")["weights"])


def assert_same_training(found, expected, atol=1e-5):
    found.succeeded(), expected.succeeded()
    for key in ("loss", "lr"):
        assert [step[key] for step in found.steps()] == pytest.approx([x[key] for x in expected.steps()], abs=atol)
    for which in ("last", "best"):
        torch.testing.assert_close(weights(found, which), weights(expected, which), rtol=0, atol=atol)
    assert found.result()["metrics"] == pytest.approx(expected.result()["metrics"], abs=1e-4)
    assert found.result()["n_parameters"] == expected.result()["n_parameters"]


def test_blocks_are_cut_and_joined_by_their_places(monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", 3 * 4 * 4)
    whole, own = torch.arange(40.0).view(10, 4), [torch.zeros(4, 4), torch.zeros(2, 1)]
    tensor = Shards((10, 4), torch.float32, [Block((2, 0), own[0]), Block((8, 3), own[1])])
    assert list(tensor.row_ranges()) == [(0, 3), (3, 6), (6, 9), (9, 10)]
    for start, stop in tensor.row_ranges():
        tensor.take(whole[start:stop], start)
    torch.testing.assert_close(own, [whole[2:6], whole[8:, 3:]])
    expected = torch.zeros(10, 4)
    expected[2:6], expected[8:, 3:] = own
    assert torch.cat([tensor.among_zeros(*rows) for rows in tensor.row_ranges()]).equal(expected)


def test_dense_weights_train_as_unsharded_with_every_option_of_the_step(tagger):
    options = "trainer.clip_norm=0.5", "trainer.accumulate=2", "trainer.ema=0.7", "trainer.average_best=2"
    found, expected = tagger(*options, SHARDED), tagger(*options)
    assert_same_training(found, expected)
    assert "as 3 block(s)" in found.err
    assert [x["grad_norm"] for x in found.steps()] == pytest.approx([x["grad_norm"] for x in expected.steps()], 1e-4)
    assert len(list((found.folder / "checkpoints").glob("*.shards-*"))) == len(list(found.folder.glob("*/*.pt")))


@needs_torchrec
@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_tables_start_and_train_as_unsharded_under_a_schedule_and_groups(clicks, optimizer, monkeypatch):
    monkeypatch.setattr(shards, "PIECE_BYTES", 4096)
    options = f"optimizer={optimizer}", "schedule.warmup_steps=3", "+param_groups.tables={match:'sparse.*',lr:0.05}"
    options += ("trainer.shard_blocks=[PairwiseDots,Linear]",) * (optimizer != "sgd")  # Then FSDP2 takes the rest.
    found = clicks(*options, SHARDED)
    assert_same_training(found, clicks(*options))
    assert found.steps()[0]["grad_norm"] is None
    assert found.steps()[0]["dense_grad_norm"] > 0


@needs_torchrec
def test_one_process_predicts_exports_and_starts_from_a_sharded_run(cli, clicks):
    from click_logs import as_text, random_rows

    Path("rows.txt").write_bytes(as_text(random_rows(20)))
    sharded, plain, scores = clicks(SHARDED).succeeded(), clicks().succeeded(), []
    for run in (sharded, plain):
        cli.run("predict", run.folder, "rows.txt", "--output", "scores.csv", "--overwrite").succeeded()
        scores.append(list(map(float, Path("scores.csv").read_text().split()[1:])))
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
    cli.run("export", sharded.folder, "--output", "exported").succeeded()
    exported = {f"model.{name}": x for name, x in load_file("exported/model.safetensors").items()}
    torch.testing.assert_close(exported, weights(sharded, "best"), rtol=0, atol=0)

    frozen = "optimizer.lr=0", "trainer.max_steps=1"
    for source in (sharded, plain):
        started = [clicks(f"init_from={source.folder}", *frozen, *how).succeeded() for how in ([], [SHARDED])]
        assert {run.result()["weights_sha256"] for run in started} == {source.result()["weights_sha256"]}


def test_torch_alone_reads_the_shards(tagger, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    run = tagger(SHARDED).succeeded()
    dcp_to_torch_save(next(run.folder.glob("checkpoints/best.shards-*")), tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["weights.model.rare.weight"].equal(
        weights(run, "best")["model.rare.weight"]
    )


@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted", "metadata", "folder"])
def test_damaged_shards_are_refused(cli, tagger, damage):
    run = tagger(SHARDED, "trainer.max_epochs=1").succeeded()
    (folder,) = run.folder.glob("checkpoints/last.shards-*")
    file = folder / (".metadata" if damage == "metadata" else "__0_0.distcp")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(file.read_bytes()[:-9] if damage == "cut" else data)
    if damage == "deleted":
        file.unlink()
    if damage == "folder":
        shutil.rmtree(folder)
    cli.run("train", f"resume={run.folder}", "trainer.max_epochs=2").refused(folder.name, "best.pt, of step 3")
    cli.run("export", run.folder, "--checkpoint", "last", "--output", "out").refused(folder.name)


def test_someone_elses_metadata_runs_no_code(tagger):
    class Planted:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    file = tagger(SHARDED).succeeded().folder / "checkpoints/best.pt"
    saved = torch.load(file)
    metadata = file.with_name(saved["shards"]["folder"]) / ".metadata"
    metadata.write_bytes(pickle.dumps(Planted()))
    del saved["shards"]["digests"][".metadata"]
    torch.save(saved, file)
    with pytest.raises(ValueError, match="fastexp has not written it"):
        checkpoints.load(file)
    assert not Path("ran").exists()


def test_a_full_disk_leaves_the_earlier_checkpoint(cli, tagger, monkeypatch):
    run, whole = tagger(SHARDED, "trainer.max_epochs=1").succeeded(), tagger(SHARDED, "trainer.max_epochs=2")

    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("torch.distributed.checkpoint.filesystem._write_item", fail)
        cli.run("train", f"resume={run.folder}", "trainer.max_epochs=2").refused("No space left", "still whole")
    torch.distributed.destroy_process_group()
    cli.run("train", f"resume={run.folder}", "trainer.max_epochs=2").succeeded()
    assert run.result()["weights_sha256"] == whole.result()["weights_sha256"]
    assert len(list(run.folder.glob("checkpoints/*"))) == 4


@needs_torchrec
@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("trainer.clip_norm=1", "before the gradient's norm is known"),
        ("trainer.accumulate=2", "each micro-batch"),
        ("trainer.ema=0.9", "double their memory"),
        ("trainer.precision=float16", "overflow"),
        ("model.embedding_dim=6", "multiple of 4"),
        ("optimizer=torch optimizer._target_=torch.optim.SGD +optimizer.momentum=0.9", "has no momentum"),
        (
            "optimizer=torch optimizer._target_=toy.OtherMomentum +optimizer.impl=optimized +optimizer.fault=false",
            "none is",
        ),
    ],
)
def test_what_fused_tables_cannot_do_is_refused(clicks, setting, words):
    assert clicks(SHARDED, *setting.split(), "optimizer.lr=0.1").refused(words).result()["steps"] == 0


def test_what_fsdp_cannot_shard_is_refused(cli, tagger):
    tagger(SHARDED, "model.fault=scalar").refused("model.scale the shape (1,)")
    tagger(SHARDED, "trainer.shard_blocks=[Blok]").refused("has no Blok")
    cli.toy(SHARDED, "trainer.device=cpu").refused("model.table, which has sparse gradients")


def test_a_run_that_cannot_fit_names_the_key_before_it_takes_the_memory(clicks, tagger, monkeypatch):
    # The weights alone would fit, but not with Adagrad's sums.
    n_rows = int(0.7 * psutil.virtual_memory().total / (26 * 4 * 16))
    clicks("dataset.remap=false", f"dataset.id_modulus={n_rows}").refused("trainer.shard=true on at least")
    monkeypatch.setattr("fastexp.engine.capacity.total_mb", lambda: 0.005)
    tagger().refused("trainer.shard=true on at least 2 such machines")


@pytest.mark.parametrize(("fault", "words"), [("gradient", "the optimizer's exp_avg"), ("evaluation", "in evaluation")])
def test_a_fault_in_sharded_dense_weights_is_different(tagger, fault, words):
    sweep = tagger(*SWEEP, f"model.fault={fault}")
    assert (sweep.code, sweep.pair["verdict"], sweep.pair["component"]) == (1, "different", "sharding")
    assert words in sweep.pair["reason"] or "the update of" in sweep.pair["reason"]


@needs_torchrec
def test_pairs_of_a_sharded_run_are_checked_on_its_twin(clicks):
    checks = clicks(SHARDED, "impl=checked", "trainer.max_steps=2").succeeded().result()["checks"]["pairs"]
    assert {part: pair["checks"] for part, pair in checks.items()} == dict.fromkeys(
        ("dataset", "model", "optimizer", "sharding"), 2
    )


@pytest.mark.slow
@needs_torchrec
@pytest.mark.parametrize("model", ["dlrm", "dcn"])
def test_two_ranks_match_one_process_on_kaggles_rows(cli, shared, model):
    options = f"dataset.path={shared}/data/criteo/kaggle_train_10k.tsv", f"model={model}", "trainer.max_steps=50"
    options += "trainer.device=cpu", "optimizer=sgd"  # Adagrad magnifies the rounding of tiny gradients.
    assert_same_training(cli.criteo(*options, SHARDED, TWO), cli.criteo(*options))


@pytest.mark.slow
@pytest.mark.parametrize("n_ranks", [2, 3])
def test_ranks_without_rows_or_targets_keep_in_step(tagger, n_ranks):
    options = "trainer.clip_norm=0.5", "trainer.accumulate=2", "trainer.ema=0.7", "+dataset.train.void_every=10"
    options += "sampler=sequential", "task.average=targets"
    assert_same_training(tagger(*options, SHARDED, f"trainer.ranks={n_ranks}"), tagger(*options))


@pytest.mark.slow
def test_ranks_that_call_other_blocks_stop(tagger):
    assert (
        "Only some ranks call model.blocks.0"
        in tagger(SHARDED, TWO, "model.fault=layer_drop").refused().result()["error"]
    )
    tagger(SHARDED, TWO, "model.fault=layer_drop", "trainer.shard_blocks=[]").succeeded()


@pytest.mark.slow
def test_blocks_too_large_to_gather_are_evaluated_by_all_ranks_alike(cli, tagger):
    Path("small_card.py").write_text(
        "import fastexp.engine.capacity\nfrom sharded import Tagger\nfastexp.engine.capacity.WHOLE_SHARE = 0\n"
    )
    assert_same_training(tagger(SHARDED, TWO, "model._target_=small_card.Tagger"), tagger())


@pytest.mark.slow
@needs_torchrec
@pytest.mark.parametrize("optimizer", ["adagrad", "rowwise_adagrad"])
def test_a_checkpoint_of_two_ranks_resumes_on_one_two_and_three(cli, clicks, optimizer):
    # One table is so large that it is cut by rows.
    rows = "".join(f"{k % 3 % 2},{k * 7919 % 50},{k % 11}\n" for k in range(900))
    Path("log.csv").write_text("y,user,city\n" + rows + "".join(f"0,u{k},1\n" for k in range(300_000)))
    data = "dataset.path=log.csv", "dataset.label=y", "dataset.categorical=[user,city]", "dataset.frequency_threshold=1"
    options = *data, f"optimizer={optimizer}", "model.embedding_dim=128", "trainer.eval_batches=1", "trainer.device=cpu"
    options += "dataset.split=[0.99,0.01,0]", "dataset.shuffle=true", SHARDED, TWO
    options += ("trainer.shard_blocks=[]",) * (optimizer == "adagrad")
    whole, first = (cli.criteo(*options, f"trainer.max_steps={n}").succeeded() for n in (8, 4))
    assert "row-wise" in (first.folder / "train.log").read_text()
    for n_ranks in (1, 2, 3):
        shutil.copytree(first.folder, resumed := Path(f"on-{n_ranks}"))
        cli.run("train", f"resume={resumed}", "trainer.max_steps=8", f"trainer.ranks={n_ranks}").succeeded()
        found = dict(checkpoints.load(resumed / "checkpoints/last.pt")["weights"])
        torch.testing.assert_close(found, weights(whole), rtol=0, atol=0 if n_ranks == 2 else 1e-5)
    assert json.loads(Path("on-2/result.json").read_text())["weights_sha256"] == whole.result()["weights_sha256"]


@pytest.mark.slow
def test_adam_and_the_average_resume_on_other_ranks(cli, tagger):
    first = tagger(SHARDED, TWO, "trainer.ema=0.7", "trainer.max_epochs=1").succeeded()
    cli.run("train", f"resume={first.folder}", "trainer.max_epochs=3", "trainer.ranks=3").succeeded()
    assert_same_training(first, tagger("trainer.ema=0.7"))


@pytest.mark.slow
@needs_torchrec
def test_torchrecs_own_model_is_equivalent_and_the_report_says_what_a_rank_saves(cli, clicks):
    Path("own/model").mkdir(parents=True)
    Path("own/model/theirs.yaml").write_text("_target_: sharded.TorchRecsDCN")
    sweep = clicks("--config-dir", "own", *SWEEP, TWO, "model=theirs").succeeded()
    assert sweep.pair["verdict"] == "equivalent"
    assert sweep.pair["resolution"] < 0.01
    assert "on the largest rank" in " ".join(sweep.out.split())


@pytest.mark.slow
@needs_torchrec
@pytest.mark.parametrize(
    ("fault", "words"),
    [("averaged", "sparse.tables"), ("rate", "sparse.tables"), ("row", "loss"), ("start", "tables.5.weight has other")],
)
def test_a_fault_in_sharded_tables_is_different(clicks, fault, words):
    sweep = clicks(*SWEEP, TWO, "model._target_=sharded.FaultyDLRM", f"+model.fault={fault}")
    assert (sweep.code, sweep.pair["verdict"], sweep.pair["component"]) == (1, "different", "sharding")
    assert words in sweep.pair["reason"]


@pytest.mark.parametrize("dataset", ["seld", "clips"])
def test_the_audio_models_kernels_work_on_sharded_weights(cli, dataset):
    runs = [getattr(cli, dataset)(f"trainer.shard={shard}", "trainer.device=cpu") for shard in ("false", "true")]
    plain, sharded = ([step["loss"] for step in run.succeeded().steps()] for run in runs)
    assert sharded == pytest.approx(plain, rel=1e-4)
    assert [run.result()["backends"]["model"] for run in runs] == ["numba", "numba"]
