"""Taking a run back to its last checkpoint."""

from typing import Any

from fastexp.engine import checkpoints
from fastexp.engine.draws import Position
from fastexp.engine.loop import Trainer
from fastexp.engine.snapshots import restore
from fastexp.run_folder import RunFolder
from fastexp.support.errors import InputError
from fastexp.support.terminal import log


def resume(trainer: Trainer, folder: RunFolder, earlier: dict[str, Any]) -> tuple[Position, bool]:
    """Returns where the run stands, and whether it was about to validate there. `earlier` is its result so far."""
    step, last = trainer.step, folder.checkpoint_file("last")
    total_steps = step.parts.total_steps
    saved = checkpoints.load(last) if step.ranks.from_first(last.exists()) else {}
    if saved and "recorder" not in saved:
        raise InputError(f"{last} holds too little to resume from. It still serves `predict`.")
    if (saved or earlier["data"] or {}).get("fingerprint", trainer.fingerprint) != trainer.fingerprint:
        raise InputError("The data has changed since this run began, so it cannot go on. Restore it, or start anew.")
    if (planned := saved.get("total_steps", total_steps)) > total_steps:
        raise InputError(f"The run was to take {planned:,} steps. That can be raised, but not cut to {total_steps:,}.")

    start = restore(step, saved) if saved else Position()
    if saved:
        trainer.recorder.restore(saved["recorder"])
        step.checks.restore(saved["checks"])
        trainer.unvalidated = start
    step.ranks.gather(None)  # Nothing is changed before every rank has found the checkpoint sound.
    if step.ranks.is_first:
        folder.rewind(start.step)
        folder.update_result(resumed_from=[*earlier["resumed_from"], start.step], metrics={}, weights_sha256=None)
    log.info(f"Resuming after step {start.step:,}" if saved else "There is no checkpoint yet, so the run starts again")
    if planned < total_steps and step.config.schedule.decay in ("linear", "cosine"):
        log.warning(
            f"The learning rate now follows the schedule for {total_steps:,} steps instead of {planned:,}, "
            "so where it had decayed it jumps back up."
        )
    return start, bool(saved.get("validates"))
