"""Phases and lines, from stacks that the code under test records of itself, so that nothing depends on timing."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from fastexp.profiling import source, times
from fastexp.profiling.allocations import growing, variables
from fastexp.profiling.clock import PATCHED, PhaseClock, StepWindow
from fastexp.profiling.loop import Loop
from fastexp.profiling.operators import covered
from fastexp.profiling.showing import as_text
from fastexp.profiling.stacks import Frame, as_stack
from fastexp.profiling.summary import Memory, Profile

SEEN = []


def mark(phase, value=None):
    """Record the caller's stack as py-spy would, with the phase that it must be given."""
    frames, frame = [], sys._getframe(1)
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    SEEN.append((phase, as_stack(frames[::-1])))
    return value


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x, phase="forward"):
        y = mark(phase, self.layer(x))
        if y.requires_grad:
            y.register_hook(lambda gradient: mark("backward", gradient))
        return inner_loss(y) if phase == "forward" else y


def inner_loss(y):
    return mark("loss", y)


class Descent(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        mark("optimizer")


def next_rows():
    return mark("data", torch.ones(3, 2))


def prefetching_by_hand(model, optimizer):
    x = next_rows()
    SEEN.clear()
    for step in range(4):
        mark("rest")
        y = model(x)
        raw = next_rows()
        x = mark("data", raw * 2)
        loss = mark("loss", y.sum())
        loss.backward()
        optimizer.step()
        mark("rest", loss.item())
        if step % 2:
            with torch.no_grad():
                rows = mark("evaluation", torch.ones(3, 2))
                model(rows, "evaluation")
    mark("outside")


def with_a_closure(model, optimizer):
    def loader(phase):
        return DataLoader(torch.ones(4, 2), collate_fn=lambda rows: mark(phase, torch.stack(rows)))

    def closure():
        mark("loss", model(x).sum()).backward()

    for x in loader("data"):  # noqa: B007
        optimizer.step(closure)
        with torch.no_grad():
            for rows in loader("evaluation"):
                model(rows, "evaluation")


def with_a_teacher(model, optimizer):
    teacher = Net()
    for step, x in enumerate(torch.ones(4, 3, 2)):
        if step == 1:  # Only now is it known to be called in each step.
            SEEN.clear()
        with torch.no_grad():
            target = teacher(x)
        (model(x) - target).sum().backward()
        optimizer.step()


def without_backward(model, optimizer):
    for x in torch.ones(4, 3, 2):
        gradients = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        model.layer.weight.grad, model.layer.bias.grad = gradients
        optimizer.step()


@pytest.fixture
def installed():
    before, clocks = [getattr(owner, name) for owner, name in PATCHED], []

    def install(clock):
        SEEN.clear()
        clocks.append(clock)
        clock.install()
        return clock

    yield install
    clocks[0].uninstall()
    assert [getattr(owner, name) for owner, name in PATCHED] == before


def own_frames(stack):
    """Leave pytest's loops out."""
    return stack[next(k for k, frame in enumerate(stack) if frame.file == __file__) :]


@pytest.mark.parametrize("train", [prefetching_by_hand, with_a_closure, with_a_teacher, without_backward])
def test_each_stack_gets_its_phase(installed, train):
    clock, model = installed(PhaseClock()), Net()
    train(model, Descent(model.parameters(), lr=0.1))
    loop = Loop({name: list(map(own_frames, stacks)) for name, stacks in clock.sites.items()})
    stacks = [(phase, own_frames(stack)) for phase, stack in SEEN]
    found = {(stack[-1].line, "outside" if loop.is_outside(stack) else loop.phase(stack)) for _, stack in stacks}
    assert found == {(stack[-1].line, phase) for phase, stack in stacks}
    assert clock.n_steps == 4


def test_backward_time_is_charged_to_forward_lines_and_adds_up(installed):
    records = []
    window = installed(StepWindow(2, traces=True))
    window.on_end = records.append
    weight = torch.ones(8, requires_grad=True)
    for _ in range(6):
        hidden = weight.exp()
        hidden.sum().backward()
    (record,) = records
    charges = times.in_steps(record, {})
    assert {source.text(line) for phase, line in charges if phase == "backward"} == {
        "hidden = weight.exp()",
        "hidden.sum().backward()",
    }
    assert (record["n_timed"], sum(charges.values())) == (2, pytest.approx(sum(record["spans"].values())))
    assert not torch.is_anomaly_enabled()


def test_the_variables_that_grow_are_found_with_their_lines():
    model, snapshots = Net(), []
    model.history, running, floats, window = {"losses": []}, 0, [], []
    for _ in range(3):
        loss = model.layer(torch.ones(2)).sum()
        model.history["losses"].append(loss)
        running += loss
        floats.append(loss.item())
        window[:] = [loss]
        snapshots.append(variables())
    found = {x.name: x.has_graph for x in growing(*snapshots)}
    assert {name: found.get(name) for name in ("history", "running", "floats", "window")} == {
        "history": True,
        "running": True,
        "floats": False,
        "window": None,
    }
    assert [source.text(x) for x in source.adding_to("running", __file__)] == ["running += loss"]
    assert [source.text(x) for x in source.adding_to("history", __file__)] == ['model.history["losses"].append(loss)']


def test_the_start_of_spawned_workers_is_not_charged_to_their_lines():
    loop, item = Frame("train.py", 9, "main"), Frame("train.py", 3, "__getitem__")
    spawned, torchs = Frame("/lib/python3.11/spawn.py", 1, "spawn_main"), "/site-packages/torch/utils/data"
    waiting = loop, Frame(f"{torchs}/dataloader.py", 1, "_try_get_data")
    fetching = Frame(f"{torchs}/_utils/worker.py", 1, "_worker_loop"), Frame(f"{torchs}/_utils/fetch.py", 1, "fetch")
    worker = {(spawned, Frame("<frozen importlib>", 1, "_find_and_load")): 90, (spawned, *fetching, item): 10}
    charges = times.in_startup(5, 1, {}, {1: {waiting: 100}, 2: worker})
    assert charges == pytest.approx({("start-up", loop): 4.5, ("start-up", item): 0.5})


def test_a_gpus_idle_time_is_the_step_less_its_kernels():
    assert covered([(5, 9), (0, 4), (2, 3), (8, 12)]) == 11
    wait = [[__file__, 1, "train"]]
    record = {"n_timed": 10, "spans": {}, "sites": {}, "busy_s": 0.025, "waits": [[wait, 3]]}
    profile = Profile("train", Path(__file__).parent, Memory(100))
    profile.add_times(record, {("forward", Frame(*wait[0])): 1.0})
    assert "idles for 75% of it (at most 4.00x). The host waits for it at test_attribution.py:1" in as_text([profile])
