"""A run folder may come from someone else."""

import csv
import shutil
from pathlib import Path

import numpy as np
import soundfile
import yaml


def edit_config(folder, change):
    config = yaml.safe_load((folder / "run.yaml").read_text())
    change(config)
    (folder / "run.yaml").write_text(yaml.safe_dump(config))


def test_compare_puts_no_environment_variable_in_the_report(cli, monkeypatch):
    sweep = cli.toy("-m", "loss.impl=reference,optimized").succeeded()
    edit_config(sweep.folder / "1", lambda config: config["dataset"].update(name="${oc.env:TOKEN}"))
    monkeypatch.setenv("TOKEN", "hunter2")
    compared = cli.run("compare", sweep.folder)
    written = "".join(file.read_text() for file in sweep.folder.iterdir() if file.is_file())
    assert "${oc.env:TOKEN}" in written
    assert "hunter2" not in written + compared.out + compared.err


def test_compare_replaces_links_and_spares_what_they_lead_to(cli):
    sweep = cli.toy("-m", "loss.impl=reference,optimized").succeeded()
    reports = [file for file in sweep.folder.iterdir() if file.stem in ("comparison", "report")]
    assert len(reports) >= 3
    (mine := Path("thesis.txt").resolve()).write_text("mine")
    for file in reports:
        file.unlink()
        file.symlink_to(mine)
    cli.run("compare", sweep.folder).succeeded()
    assert mine.read_text() == "mine"
    assert sweep.pair["verdict"] == "identical"


def test_resume_takes_only_the_jobs_own_keys(cli, monkeypatch):
    run = cli.toy("trainer.max_steps=2").succeeded()
    callback = {"_target_": "os.mkdir", "_args_": [str(Path("called").resolve())]}
    edit_config(run.folder, lambda config: config.update(hydra={"callbacks": {"own": callback}}))
    (run.folder / "base.yaml").write_text(yaml.safe_dump({"hydra": {"callbacks": {"own": callback}}}))
    cli.run("train", f"resume={run.folder}", "trainer.max_steps=4").succeeded()
    assert run.result()["steps"] == 4
    assert not Path("called").exists()


def test_a_clips_name_is_no_formula_in_the_csv(cli):
    run = cli.clips().succeeded()
    Path("clips").mkdir()
    soundfile.write("clips/=1+1.wav", np.random.default_rng(0).normal(0, 0.1, 4000), 16_000)
    shutil.copy("clips/=1+1.wav", "clips/plain.wav")
    cli.run("predict", run.folder, "clips", "--output", "out.csv").succeeded()
    assert [row[0] for row in csv.reader(Path("out.csv").read_text().splitlines())] == [
        "path",
        "'=1+1.wav",
        "plain.wav",
    ]
