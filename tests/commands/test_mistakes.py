from contextlib import nullcontext

import pytest

from fastexp import InputError
from fastexp.config.component import Component


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["stpes=3"], ["Unknown key stpes"]),
        (["+stpes=3"], ["Unknown key stpes"]),
        (["trainer.max_stpes=3"], ["Unknown key trainer.max_stpes", "Did you mean trainer.max_steps?"]),
        (["+trainer.max_stpes=3"], ["Unknown key trainer.max_stpes", "Did you mean trainer.max_steps?"]),
        (["loss.detla=1"], ["Unknown key loss.detla", "Did you mean loss.delta?"]),
        (["+loss.gama=1"], ["Unknown key loss.gama"]),
        (["++dataset.pth=x"], ["Unknown key dataset.pth"]),
        (["+optimizer.gamma=1"], ["Unknown key optimizer.gamma"]),
        (["impl=refrence"], ["impl must be", "Did you mean reference?"]),
        (["loss.impl=refrence"], ["loss.impl must be", "Did you mean reference?"]),
        (["optimizer.impl=reference"], ["optimizer.impl cannot be set", "sampler", "loss"]),
        (["+optimizer.impl=reference"], ["optimizer.impl cannot be set", "sampler", "loss"]),
        (["impl=checked", "loss=cross_entropy", "sampler=shuffle", "model.impl=reference"], ["nothing to check"]),
        (["loss=axee"], ["no loss=axee", "Did you mean axe?", "cross_entropy"]),
        (["experiment=nope"], ["multi30k"]),
        (["~check"], ["check cannot be removed"]),
        (["export=out"], ["export is for"]),
        (["seed=-1"], ["seed must be"]),
        (["trainer.max_steps=0"], ["trainer.max_steps must be at least 1"]),
        (["trainer.max_steps=abc"], ["trainer.max_steps", "abc"]),
        (["trainer.max_steps=1e3"], ["trainer.max_steps"]),
        (["trainer.workers=-1"], ["trainer.workers must be"]),
        (["trainer.precision=bf16"], ["Did you mean bfloat16?"]),
        (["trainer.device=gpu"], ["trainer.device must be"]),
        (["trainer.device=cuda:99"], ["cuda:99"]),
        (["trainer.device=mps", "trainer.ranks=2"], ["trainer.ranks must be 1"]),
        (["trainer.ranks=0"], ["trainer.ranks"]),
        (["check.every=0"], ["check.every must be"]),
        (["schedule.decay=step"], ["schedule.decay must be"]),
        (["optimizer.lr=-1"], ["optimizer.lr must be"]),
        (["optimizer.lr=nan"], ["optimizer.lr must be"]),
        (["optimizer.lr=fast"], ["optimizer.lr must be a number"]),
        (["optimizer.betas=[2.0,0.9]"], ["optimizer", "beta"]),
        (["loss.delta=0"], ["loss.delta must be above 0"]),
        (["loss.delta=abc"], ["loss.delta must be a number"]),
        (["loss.delta=null"], ["loss.delta must be a number"]),
        (["loss.backend=cuda"], ["loss.backend must be one of"]),
        (["+loss.reduction=none"], ["mean as a scalar"]),
        (["model.width=30"], ["model.width must be a multiple"]),
        (["model.width=16.5"], ["model.width must be a whole number"]),
        (["task.merge_repeats=maybe"], ["task.merge_repeats must be true or false"]),
        (["sampler.max_tokens=3"], ["sampler.max_tokens is 3"]),
        (["sampler=shuffle", "sampler.batch_size=0"], ["sampler.batch_size must be"]),
        (["sampler=faulty", "sampler.fault=outside"], ["index -1"]),
        (["dataset.limit=0"], ["dataset.limit must be"]),
        (["dataset.vocab_size=10"], ["dataset.vocab_size is 10"]),
        (["dataset.target=de"], ["dataset.target must differ"]),
        (["dataset.path=nowhere"], ["dataset.path does not exist", "nowhere"]),
        (["dataset.path="], ["dataset.path is empty"]),
        (["dataset.path=données"], ["inner quotes"]),
        (["dataset.path=${nope}"], ["dataset.path", "nope"]),
        (["dataset.store=nowhere"], ["nowhere is not a whole store"]),
        (["loss._target_=absent.Loss"], ["cannot import absent.Loss"]),
        (["loss=plain", "loss._target_=planted.WrongHead", "~loss.impl"], ["does not fit", "loss=axe, loss=cross"]),
        (["sampler=shuffle", "sampler._target_=planted.NeedsLabels", "~sampler.batch_size"], ["sampler=shuffle"]),
        (["--config-dir", "absent"], ["absent"]),
    ],
    ids=lambda value: value[-1],
)
def test_a_mistake_gets_one_short_message(cli, overrides, words):
    run = cli.nat(*overrides).refused(*words)
    assert len(run.err.partition("Error: ")[2].splitlines()) == 1


@pytest.mark.parametrize("override", ["impl=reference,optimised", "loss.impl=reference,fast", "seed=0,x", "+stpes=3"])
def test_a_sweep_is_refused_before_its_first_job(cli, override):
    sweep = cli.nat("-m", override).refused(override.lstrip("+").partition("=")[0])
    assert not list(sweep.folder.glob("*/result.json"))


def test_unknown_keys_are_refused_before_the_data_is_prepared(cli):
    cli.nat("+model.depth=3", f"cache_dir={cli.folder / 'cache'}").refused("model.depth")
    assert not (cli.folder / "cache").exists()


def test_a_folder_whose_run_never_began_can_be_used_again(cli):
    failed = cli.nat("loss.delta=0").refused()
    cli.nat(f"hydra.run.dir={failed.folder}").succeeded()


def test_flags_may_stand_between_overrides(cli):
    assert cli.toy("seed=1", "-m", "loss.impl=reference,optimized").succeeded().pair


@pytest.mark.parametrize(("argument", "code"), [("--help", 0), ("loss=axee", 1), ("+stpes=3", 1), ("impl=x", 1)])
@pytest.mark.slow
def test_help_and_typos_answer_without_torch(cli, argument, code):
    run = cli.run("train", argument, fresh=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert run.code == code
    assert "hydra" in run.err
    assert "| torch" not in run.err
    assert not list(cli.folder.glob("outputs/*"))


class Layers:
    def __init__(self, n_layers=1, beta1=0.9, **options):
        self.legacy = options.pop("n_layer", None)


class Wider(Layers):
    def __init__(self, width=8, **options):
        super().__init__(**options)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("widht", "width"),
        ("Width", "width"),
        ("nlayers", "n_layers"),
        ("n_layers", None),
        ("n_layer", None),
        ("beta2", None),
        ("dropout", None),
    ],
)
def test_a_near_miss_of_an_argument_is_refused_behind_kwargs(key, meant):
    component = Component("model", {"_target_": f"{__name__}.Wider", key: 2})
    with pytest.raises(InputError, match=f"Did you mean model.{meant}") if meant else nullcontext():
        component.check([])
