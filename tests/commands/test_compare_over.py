"""compare.over: any key of a component chooses among implementations."""

import json
import shlex
import shutil

import pytest
from devices import FASTEST

import fastexp


def verdicts(sweep):
    return [(pair["baseline"], pair["candidate"], pair["verdict"]) for pair in sweep.pairs]


def test_of_three_values_the_wrong_one_alone_is_different(cli):
    sweep = cli.toy("-m", "loss.gap=0,0.01,1e-7", "compare.over=loss.gap")
    assert (sweep.code, verdicts(sweep)) == (1, [("0", "1", "different"), ("0", "2", "equivalent")])
    assert (sweep.pairs[0]["component"], sweep.pairs[0]["step"]) == ("loss", 1)
    assert fastexp.replay(sweep.folder / "1/settle/mismatch.pt")

    moved = sweep.folder = sweep.folder.rename(cli.folder / "moved")
    assert (cli.run("compare", moved).code, verdicts(sweep)[1]) == (1, ("0", "2", "equivalent"))
    shutil.rmtree(moved / "0")
    cli.run("compare", moved)
    assert verdicts(sweep) == [("0", "1", "different"), ("0", "2", "incomparable")]


@pytest.mark.parametrize(
    ("key", "values", "part"),
    [
        ("model.fault", "null,none,evaluation", "model"),
        ("optimizer.fault", "false,null,true", "optimizer"),
        ("dataset.fault", "false,none,val", "dataset"),
    ],
)
@pytest.mark.slow
def test_it_works_for_each_kind_of_component(cli, key, values, part):
    same, wrong = cli.toy("-m", f"{key}={values}", f"compare.over={key}").pairs
    assert (same["verdict"], wrong["verdict"], wrong["component"]) == ("identical", "different", part)


@pytest.mark.slow
def test_it_works_for_a_backend_and_for_a_whole_group(cli):
    assert cli.nat("-m", f"loss.backend=torch,{FASTEST}", "compare.over=loss.backend").succeeded().pair["resolution"]
    sweep = cli.nat("-m", "loss=axe,plain,large_gradient", "compare.over=loss")
    assert [pair["verdict"] for pair in sweep.pairs] == ["equivalent", "different"]


def test_the_first_value_is_the_baseline_also_when_the_grid_grows(cli):
    sweep = cli.toy("-m", "loss.gap=1e-7,0").succeeded()
    started = sweep.result("0")["started"]
    cli.toy("-m", "loss.gap=2e-7,0,1e-7", "compare.over=loss.gap", f"hydra.sweep.dir={sweep.folder}").succeeded()
    assert [pair[:2] for pair in verdicts(sweep)] == [("0-2", "1"), ("0-2", "0")]
    assert sweep.result("0")["started"] == started
    flipped = cli.toy("-m", "loss.impl=optimized,reference", "compare.over=loss.impl").succeeded()
    assert verdicts(flipped) == [("0", "1", "identical")]


def test_a_wrong_impl_is_blamed_only_on_the_runs_that_have_it(cli):
    grid = "loss.impl=reference,optimized", "loss.gap=0,0.01"  # The reference ignores the gap.
    sweep = cli.toy("-m", *grid, "compare.over=loss.gap")
    assert [pair["verdict"] for pair in sweep.pairs] == ["identical", "identical", "different"]


def test_an_unsettled_value_prints_the_command_that_settles_it(cli):
    sweep = cli.toy("-m", "loss.gap=0,1e-7", "compare.over=loss.gap", "compare.settle=false")
    assert sweep.code == 3
    cli.run("train", *shlex.split(sweep.out.partition("python -m fastexp.train ")[2].splitlines()[0])).succeeded()
    cli.run("compare", sweep.folder).succeeded()
    assert json.loads((sweep.folder / "comparison.json").read_text())["pairs"][0]["verdict"] == "equivalent"


def test_a_key_that_judges_nothing_is_no_pass(cli):
    cli.toy("-m", "loss.gap=0,1", "compare.over=loss.gab").refused("Did you mean loss.gap")
    cli.toy("-m", "seed=0,1", "compare.over=seed").refused("must be a key of a component")
    unvaried = cli.toy("-m", "loss.gap=0,1e-7", "compare.over=loss.at")
    assert (unvaried.code, "has judged nothing" in unvaried.out) == (1, True)
