"""The page, the Markdown and the CSV."""

import csv
import html
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from fastexp.report.files import publish
from fastexp.runs.comparison import compare_folders

HOSTILE = "=1+1 <script>document.title='ran'</script> | [a](b) *c* `d`\n# e"
NAME = "=<img src=x onerror=alert(1)>|_x_"


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.text += text


@pytest.fixture
def folder(make_run, add_race, tmp_path):
    scored = {"headline_metrics": ["auc"], "rss_mb_by_second": [[0, 100], [2, 150]]}
    for seed in range(3):
        for impl, seconds in [("reference", 2.0), ("optimized", 1.0)]:
            losses = [1 / step + 1e-6 * seconds for step in range(1, 21)]
            make_run(
                f"{seed}{impl}",
                impl,
                [seconds] * 20,
                seed=seed,
                losses=losses,
                metrics={"val/auc": 0.6 + seed / 10},
                **scored,
            )
        checks = {"pairs": {"loss": {"checks": 20, "ties": 0}}, "every": 1, "steps": [[1, 20]], "mismatch": None}
        make_run(f"{seed}optimized/settle", "checked", seed=seed, losses=losses, checks=checks, settles="yes")
    add_race("0reference", "0optimized", [[2.02, 1], [2, 1.01], [2, 1]])
    make_run(
        "broken",
        "optimized",
        [],
        seed=9,
        status="failed",
        error=HOSTILE,
        overrides=[NAME],
        command_line=["```", HOSTILE],
    )
    publish(compare_folders([tmp_path]), tmp_path)
    return tmp_path


def test_the_page_leads_with_the_verdicts_and_needs_nothing_else(folder):
    source = (folder / "report.html").read_text(encoding="utf-8")
    page = Elements(source)
    assert (
        re.search("<h1>(.*)</h1>", source)[1] == "All 3 comparisons found the same results. 1 of 7 runs did not finish."
    )
    assert "The same, up to rounding, and 2.00 times as fast." in page.text
    assert "0.7000 ± 0.1" in page.text
    assert page.tags.count("figure") == 3 * 3
    assert not {"script", "img", "link", "a", "iframe"} & set(page.tags)
    assert not re.search(r"https?:|url\(|@import", source)


def test_users_text_stays_text_in_markdown_and_csv(folder):
    rendered = Elements(MarkdownIt().enable("table").render((folder / "report.md").read_text(encoding="utf-8")))
    assert f"broken {NAME}: failed. {' '.join(HOSTILE.split())}" in rendered.text
    assert not {"script", "img", "a", "em", "h1"} & set(rendered.tags)
    assert rendered.tags.count("code") == 1

    with (folder / "runs.csv").open(newline="", encoding="utf-8") as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert rows[f"broken {NAME}"]["error"] == f"'{HOSTILE}"
    assert [rows["1optimized"][key] for key in ("verdict", "val/auc", "seed")] == ["equivalent", "0.7", "1"]


def test_the_page_in_a_browser(folder, tmp_path_factory):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("There is no Chromium")
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    quiet += ["--disable-component-update", f"--user-data-dir={tmp_path_factory.mktemp('browser')}"]
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, "--headless", *quiet, *as_root, "--dump-dom", (folder / "report.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert re.search("<title>(.*)</title>", shown)[1].startswith("fastexp: All 3 comparisons")
    assert HOSTILE in html.unescape(shown)
    assert (Elements(shown).tags.count("polyline"), "script" in Elements(shown).tags) == (3 * 5, False)


def test_two_commits_are_compared_like_with_like(make_run, tmp_path):
    for commit, first_loss in [("a", 1.0), ("b", 1.5)]:
        for impl in ("reference", "optimized"):
            make_run(f"{commit}-{impl}", impl, losses=[first_loss] + [1.0] * 19, git_commit=commit)
    found = {
        (p.baseline.folder.path.name, p.candidate.folder.path.name): p.verdict.name
        for p in compare_folders([tmp_path]).pairs
    }
    assert found == {
        ("a-reference", "a-optimized"): "unsettled",
        ("b-reference", "b-optimized"): "unsettled",
        ("a-reference", "b-reference"): "different",
        ("a-optimized", "b-optimized"): "different",
    }
