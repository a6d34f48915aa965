"""The learning rate of each step."""

import math

from fastexp.config.schema import ScheduleConfig


def lr_factor(schedule: ScheduleConfig, step: int, total_steps: int) -> float:
    """The share of the peak rate at `step`, from 1. It is never zero, so that no step is wasted."""
    step = min(step, total_steps)
    warmup = max(schedule.warmup_steps, 1)
    left = min((total_steps - step + 1) / (schedule.decay_fraction * total_steps), 1)
    decay = {
        "none": 1,
        "linear": left,
        "cosine": (1 - math.cos(math.pi * left)) / 2,
        "inverse_sqrt": math.sqrt(warmup / max(step, warmup)),
    }[schedule.decay]
    return min(step / warmup, 1) * (schedule.final_factor + (1 - schedule.final_factor) * decay)
