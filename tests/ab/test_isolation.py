"""What a script does to files, and what is left of it afterwards."""

import os
import shlex
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from fastexp.ab import processes
from fastexp.ab.processes import Failed, Running, Script, checked_out, workspace
from fastexp.ab.recorder.settings import RecorderSettings
from fastexp.support.errors import InputError
from fastexp.support.signals import is_alive

pytestmark = pytest.mark.skipif(os.name != "posix", reason="fastexp.ab needs POSIX")
PYTHON = shlex.quote(sys.executable)

WRITER = """
import os, pathlib, shutil, sqlite3, tempfile
assert not os.path.exists("new")
os.makedirs("new/deep")
pathlib.Path("new/deep/a").write_text("a")
shutil.copy2("new/deep/a", "new/b")
os.rename("new/deep", "new/moved")
assert open("new/moved/a").read() + open("new/b").read() == "aa"
assert "b" in os.listdir("new")
with open("kept/log", "a") as file:
    file.write(" and more")
assert open("kept/log").read() == "mine and more"
with tempfile.NamedTemporaryFile("w", dir="kept", delete=False) as file:
    file.write("theirs")
os.replace(file.name, "kept/model")
assert open("kept/model").read() == "theirs"
os.remove("kept/model")
assert not os.path.exists("kept/model")
assert [path.name for path in pathlib.Path("kept").glob("*")] == ["log"]
with sqlite3.connect("results.db") as database:
    assert database.execute("delete from scores").rowcount == 1
assert os.system("echo theirs > write.py; rm -r checkpoints") == 0
os.rename("kept", "old")
shutil.rmtree("old")
shutil.rmtree("kept", ignore_errors=True)
os.mkdir("kept")
assert os.listdir("kept") == []
with tempfile.TemporaryDirectory() as folder:
    os.makedirs(f"{folder}/x/y")
assert not os.path.exists(folder)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return Path.cwd()


@pytest.fixture(params=["overlay", "landlock"])
def space(request, tmp_path, monkeypatch):
    can_protect = processes._can_protect
    if not can_protect(request.param, tmp_path):
        pytest.skip(f"This kernel offers no {request.param}")
    monkeypatch.setattr(processes, "_can_protect", lambda kind, folder: kind == request.param)
    with workspace(tmp_path / "logs", 60) as space:
        yield space
    assert not space.scratch.exists()


def output_of(script, space):
    with Running(script, script.name, space, RecorderSettings()) as run:
        assert not list(run.records())
    return run.log.read_text()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_script_sees_its_own_writes_and_nobody_else_does(project, space):
    for name in ("kept", "checkpoints"):
        Path(name).mkdir()
    with closing(sqlite3.connect("results.db")) as database:
        database.executescript("create table scores (auc); insert into scores values (0.8);")
    for name, text in {"kept/log": "mine", "kept/model": "mine", "write.py": WRITER}.items():
        Path(name).write_text(text)
    before = contents(project)
    assert [output_of(Script(name, f"{PYTHON} write.py", project), space) for name in "AB"] == ["", ""]
    assert contents(project) == before


def test_files_elsewhere_are_safe_through_any_link(project, space, tmp_path):
    elsewhere = tmp_path / "best.pt"
    elsewhere.write_text("mine")
    Path("soft").symlink_to(elsewhere)
    Path("hard").hardlink_to(elsewhere)
    output_of(
        Script("A", f"echo x > soft; echo x > hard; truncate -s 0 {elsewhere}; rm {elsewhere}; true", project), space
    )
    assert elsewhere.read_text() == "mine"


def test_without_protection_it_needs_consent(project, tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "_can_protect", lambda kind, folder: False)
    with pytest.raises(InputError, match="--allow-writes"), workspace(tmp_path / "logs", 60):
        pass
    with workspace(tmp_path / "logs", 60, allows_writes=True) as space:
        output_of(Script("A", "echo written > file", project), space)
    assert Path("file").read_text() == "written\n"


def test_the_environment_of_a_script(project, space):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('chained')")
    code = "import os, random; print(os.environ['WANDB_MODE'], random.random())"
    first, second = (output_of(Script(n, f'PYTHONPATH=own {PYTHON} -c "{code}"', project), space) for n in "AB")
    assert first == second
    assert first.startswith("chained\ndisabled")


def test_revisions_run_their_own_code_on_the_working_trees_data(project, space, monkeypatch):
    def git(*words):
        subprocess.run(["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *words], check=True)

    git("init", "-q")
    Path("src").mkdir()
    Path("run.py").write_text("import mine; print(mine.VERSION, open('data').read()); open('new', 'w').write('x')")
    for version in ("first", "second", "edited"):
        Path("src/mine.py").write_text(f"VERSION = {version!r}")
        if version != "edited":
            git("add", ".")
            git("commit", "-qm", version)
    Path("data").write_text("rows")
    monkeypatch.setenv("PYTHONPATH", str(project / "src"))  # As an editable install does.
    before = contents(project)
    scripts = [checked_out("A", f"{PYTHON} run.py", revision, space) for revision in ("HEAD~1", "HEAD")]
    assert [output_of(script, space) for script in scripts] == ["first rows\n", "second rows\n"]
    with pytest.raises(InputError, match="git knows no revision nope"):
        checked_out("A", "true", "nope", space)
    assert contents(project) == before


def test_a_crash_is_quoted_and_a_hang_is_killed(project, tmp_path):
    detached = (
        "import subprocess as s; print(s.Popen(['sleep', '99'], start_new_session=True).pid); s.run(['sleep', '99'])"
    )
    with workspace(tmp_path / "logs", 60, allows_writes=True) as space:
        with pytest.raises(Failed, match=r"A failed with status 1.*ZeroDivisionError"):
            output_of(Script("A", f"{PYTHON} -c 1/0 2>&1 | tee log", project), space)
        space = space._replace(timeout_s=3)
        with pytest.raises(Failed, match="B took no step for 3 s"):
            output_of(Script("B", f'{PYTHON} -c "{detached}"', project), space)
        assert not is_alive(int((tmp_path / "logs/B.log").read_text()))


@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
@pytest.mark.slow
def test_no_process_outlives_the_command(project, number):
    script = "(setsid sleep 99 &); sleep 99; true"
    with subprocess.Popen([sys.executable, "-m", "fastexp.ab", script, script, "--allow-writes"]) as command:
        while sum(child.name() == "sleep" for child in psutil.Process(command.pid).children(True)) < 2:
            assert command.poll() is None
            time.sleep(0.1)
        children = psutil.Process(command.pid).children(True)
        command.send_signal(number)
    deadline = time.monotonic() + 60
    while any(is_alive(child.pid) for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not list(project.rglob("comparison.json"))
