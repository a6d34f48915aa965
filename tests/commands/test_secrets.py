"""Made-up secrets reach the code that needs them, and no file, tracker or terminal."""

import gzip
import lzma
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from fastexp.support.secrets import hide, masked

SECRETS = {"argument": "made-up-1111", "variable": "made-up-2222", "url": "made-up-3333", "yaml": "made-up-4444"}
PRIVATE = """
import own

def points(token, headers, url, api_key):
    given = [token, headers["X-Login"].removeprefix("me "), url.partition("@")[0].rpartition(":")[2], api_key]
    assert [word[-4:] for word in given] == ["1111", "2222", "3333", "4444"]
    return own.Points()

class Net(own.Net):
    def __init__(self, impl, password, fails=False):
        super().__init__(impl)
        if fails:
            raise ValueError("Refused: " + password)
"""
CONFIG = f"""# @package _global_
defaults: [{{override /dataset: torch}}, _self_]
dataset:
  train:
    _target_: private.points
    token: null
    url: null
    headers: {{X-Login: "me ${{oc.env:LAB_TOKEN}}"}}
    api_key: {SECRETS["yaml"]}
  val: {{_target_: own.Points}}
model: {{_target_: private.Net, impl: "${{impl}}", password: "${{oc.env:LAB_TOKEN}}", fails: false}}
loss: {{_target_: torch.nn.CrossEntropyLoss}}
trainer: {{max_steps: 2}}
"""
TYPED = f"dataset.train.token={SECRETS['argument']}", f"dataset.train.url=postgresql://me:{SECRETS['url']}@db.invalid/x"


@pytest.fixture
def train(cli, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", SECRETS["variable"])
    monkeypatch.syspath_prepend(cli.folder)
    Path("private.py").write_text(PRIVATE)
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/private.yaml").write_text(CONFIG)
    return lambda *more, **options: cli.train("--config-dir", "conf", "experiment=private", *TYPED, *more, **options)


def leaks(*outcomes):
    contents = {"terminal": "".join(outcome.out + outcome.err for outcome in outcomes).encode()}
    for file in Path().rglob("*"):
        if file.is_file() and file.parts[0] != "conf":
            contents[file] = file.read_bytes()
            for unpack in (lzma.decompress, gzip.decompress):
                with suppress(lzma.LZMAError, OSError, EOFError):
                    contents[file] = unpack(contents[file])
    return [
        (where, name) for where, content in contents.items() for name, x in SECRETS.items() if x.encode() in content
    ]


@pytest.mark.parametrize("logger", [None, "tensorboard", "mlflow", "wandb"])
def test_a_sweep_and_its_tracker_keep_no_secret(train, logger):
    logging = [f"logger={logger}"] * bool(logger) + ["logger.tracking_uri=sqlite:///mlflow.db"] * (logger == "mlflow")
    if logger:
        pytest.importorskip(logger)
    before = dict(os.environ)
    sweep = train("-m", "impl=reference,optimized", *logging).succeeded()
    assert leaks(sweep) == []
    assert "db.invalid" in (sweep.folder / "report.md").read_text(encoding="utf-8")
    assert not [name for name in os.environ.keys() - before if "SECRET" in name]


@pytest.mark.slow
def test_jobs_checks_and_races_in_other_processes_get_the_secrets(train):
    sweep = train("-m", "impl=reference,optimized", "compare.race=true", "compare.budget_s=8", fresh=True).succeeded()
    assert sweep.pair["speedup"]
    assert leaks(sweep) == []


def test_the_default_of_a_variable_is_a_secret_too(train, monkeypatch):
    monkeypatch.setitem(SECRETS, "default", "made-up-5555")
    assert leaks(train("-m", "seed=0", "model.password=${oc.env:UNSET,made-up-5555}").succeeded()) == []


def test_an_error_does_not_repeat_a_secret(train):
    assert leaks(train("-m", "model.fails=true,false").refused("Refused: ***")) == []


def test_a_run_repeats_and_resumes_once_its_secrets_are_given_again(cli, train, monkeypatch):
    first = train().succeeded()
    resume = "train", f"resume={first.folder}", "trainer.max_steps=3"
    cli.run(*resume).refused("dataset.train.token holds a secret", "FASTEXP_SECRET_DATASET_TRAIN_TOKEN")
    monkeypatch.setenv("FASTEXP_SECRET_DATASET_TRAIN_API_KEY", "rotated-4444")
    assert cli.train("--config-dir", first.folder, "--config-name", "run", *TYPED).succeeded().result()["reproduced"]
    cli.run(*resume, *TYPED).succeeded()
    assert (first.result()["steps"], leaks()) == (3, [])


@pytest.mark.slow
def test_ab_keeps_no_secret(cli, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", SECRETS["variable"])
    Path("script.py").write_text(
        "import os, sys, torch\nprint(sys.argv, os.environ['LAB_TOKEN'], os.environ['HF_TOKEN'])\n"
        "w = torch.ones(2, requires_grad=True)\nsgd = torch.optim.SGD([w], 0.1)\n"
        "for _ in range(3):\n    w.square().sum().backward()\n    sgd.step()\n    sgd.zero_grad()\n"
    )
    line = f"HF_TOKEN={SECRETS['yaml']} {sys.executable} script.py --token {SECRETS['argument']}"
    line += f" 'https://me:{SECRETS['url']}@db.invalid'"
    saved = cli.run("ab", "--save", "base.ab", line, "--steps", 2, "--rounds", 0, fresh=True).succeeded()
    judged = cli.run("ab", "--against", "base.ab", line, "--rounds", 0, fresh=True).succeeded()
    assert any("***" in log.read_text() for log in Path("outputs").rglob("*.log"))
    assert leaks(saved, judged) == []


def test_the_secrets_of_an_old_run_stay_out_of_its_report(cli):
    run = cli.toy().succeeded()
    saved = run.folder / "run.yaml"
    saved.write_text(saved.read_text().replace("name: toy", f"name: toy\n  password: {SECRETS['yaml']}"))
    cli.run("compare", run.folder, "--output", "out").succeeded()
    assert [where for where, _ in leaks()] == [saved.relative_to(cli.folder)]


@pytest.mark.parametrize(
    ("key", "value", "is_hidden"),
    [
        ("password", "x", True),
        ("db_password", 123456, True),
        ("apiKey", "abc", True),
        ("hf_token", "hf_abcdefgh", True),
        ("wandb_key", "0123456789abcdef0123", True),
        ("aws_secret_access_key", "ab/cd+ef", True),
        ("credentials", {"user": "someone"}, True),
        ("url", "https://host.invalid/a?X-Amz-Signature=0a1b2c3d&x=1", True),
        ("url", "https://ghp_0123456789abcdef@host.invalid/a", True),
        ("dsn", "host=db password=abc user=me", True),
        ("url", "postgres://me:ab/cd@host.invalid/db", True),
        ("args", ["--password", "abc"], True),
        ("db_password", 1234.5, True),
        ("options", '{"password": "abc"}', True),
        ("args", ["--name", "abcdefgh"], False),
        ("url", "https://host.invalid:8080/a@b", False),
        ("metric_key", "val_loss_top5_2024", False),
        ("pad_token", "endoftext", False),
        ("my_token", "<|im_start|>", False),
        ("token", True, False),
        ("max_tokens", "unlimited", False),
        ("tokenizer", "sentencepiece", False),
        ("sort_key", "length_of_source", False),
        ("token_file", "absent/token.txt", False),
        ("url", "https://me@host.invalid:8080/a?page=2", False),
    ],
)
def test_which_values_are_secrets(key, value, is_hidden):
    assert (hide({key: value}) != {key: value}) == is_hidden


def test_a_plain_password_spoils_no_other_word():
    assert masked("postgresql://postgres:postgres@db") == "postgresql://postgres:***@db"
