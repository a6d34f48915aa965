"""After training: averaging the best checkpoints, tuning the task's keys on validation, and the test."""

from pathlib import Path

import torch
from torch import Tensor

from fastexp.engine import checkpoints
from fastexp.engine.draws import Position
from fastexp.engine.evaluation import Evaluation, evaluate
from fastexp.engine.loop import Trainer
from fastexp.run_folder import RunFolder
from fastexp.support.terminal import log


def finish(trainer: Trainer, folder: RunFolder, *, has_test: bool) -> None:
    """It starts from files that it never changes the weights of, so a resumed run can do it all again."""
    step, recorder = trainer.step, trainer.recorder
    task, ranks, tune = step.parts.task, step.ranks, getattr(step.parts.task, "tune", None)
    best = ranks.from_first(recorder.best)
    kept = [folder.kept_checkpoint_file(number) for _, number in best]
    if len(kept) < (wanted := step.config.trainer.average_best):
        log.warning(f"trainer.average_best is {wanted}, but {len(kept)} were validated. Lower trainer.validate_every.")
    if not has_test and len(kept) == 1 and not tune:
        return

    def load(files: list[Path]) -> Position:
        position = None
        if ranks.is_first:
            position, weights = _average(files)
            task.load_state_dict(weights)
        ranks.copy_from_first([*task.parameters(), *task.buffers()])
        return Position(*ranks.from_first(position))

    tried: list[Evaluation] = []

    def validate() -> float:
        tried.append(ranks.from_first(trainer.validation_scores()))
        return recorder.merit(tried[-1])

    merit = best[0][0]
    if len(kept) == 1:
        position = load([folder.checkpoint_file("best")])
    else:
        position, what = load(kept), f"The mean of the {len(kept)} best checkpoints"
        if (found := validate()) < merit:
            log.info(f"{what} validates worse than the best one, so it is not used.")
            position, what, found = load(kept[:1]), f"Step {best[0][1]:,}", validate()
        merit = found
        if ranks.is_first:
            recorder.improvement(what, position, tried[-1], {})

    n_before = len(tried)
    if tune and (tuned := tune(validate, merit)) and ranks.is_first:
        scores = max(tried[n_before:], key=recorder.merit, default=None)
        what = f"Tuned on validation, {', '.join(f'task.{key}={value}' for key, value in tuned.items())}"
        recorder.improvement(what, position, scores if scores and recorder.merit(scores) > merit else None, tuned)

    if has_test:
        with step.watch.phase("test"):
            if scores := evaluate(step, "test", step.parts.dataset.open("test")):
                recorder.test(scores)


def _average(files: list[Path]) -> tuple[Position, dict[str, Tensor]]:
    """The first one's position and integers, and the mean of their floats."""
    first = checkpoints.load(files[0])
    weights: dict[str, Tensor] = first["weights"]
    for count, file in enumerate(files[1:], 2):
        for name, other in checkpoints.load(file)["weights"].items():
            if other.is_floating_point():
                weights[name] = torch.lerp(weights[name], other, 1 / count)
    return Position(*(first[field] for field in Position._fields)), weights
