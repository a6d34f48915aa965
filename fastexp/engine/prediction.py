"""What is done with a trained model: predicting, scoring it on other data, and exporting it."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from safetensors.torch import save_file

from fastexp.config.component import Component
from fastexp.config.schema import unknown_key
from fastexp.engine import checkpoints
from fastexp.engine.build import EXAMINED_BATCHES, TaskModule, build_seeded
from fastexp.engine.data import read_by_index
from fastexp.engine.device import Device, explaining_lack_of_memory
from fastexp.engine.distributed import Ranks
from fastexp.engine.evaluation import Evaluator
from fastexp.engine.frozen import build_model, saved_facts, with_frozen
from fastexp.parity.values import EXACT, find_difference
from fastexp.protocols import Dataset, DatasetMembers, TaskMembers
from fastexp.support.config_keys import flatten
from fastexp.support.errors import InputError, listing
from fastexp.support.machine import Member
from fastexp.support.terminal import log


@explaining_lack_of_memory("Use a smaller --batch-size, or --device cpu.")
def predict(
    checkpoint: Path, source: Path, output: Path, overrides: Sequence[str], device: str, batch_size: int | None
) -> None:
    saved = _load(checkpoint)
    task = _build_task(saved, Device.named(device), overrides)
    with torch.no_grad():
        if dataset := saved["config"].get("dataset"):
            split = Component("dataset", dataset).build().open_input(_described(source))
            task.predict_split(split, output, batch_size)  # type: ignore[operator]
        else:
            task.predict(source, output, batch_size)


@explaining_lack_of_memory("Use a smaller --batch-size, or --device cpu.")
def evaluate(
    checkpoint: Path,
    config: dict[str, Any],
    data: Path | None,
    overrides: Sequence[str],
    *,
    split: str | None,
    device: str,
    batch_size: int | None,
) -> dict[str, float]:
    """Return the metrics by the names that they have in result.json. `config` is the run's."""
    saved, where = _load(checkpoint), Device.named(device, config["trainer"]["precision"])
    of_dataset = [word for word in overrides if word.lstrip("+").startswith("dataset.")]
    dataset, split = _open_data(config, data, _parsed([word.lstrip("+") for word in of_dataset]), split)
    loss = build_seeded(Component("loss", config["loss"]).given(saved_facts(saved)), config["seed"])
    task = _build_task(saved, where, [word for word in overrides if word not in of_dataset], loss)
    members, items = TaskMembers(task), dataset.open(split)
    for fact in sorted(saved["info"].keys() - {*members.facts_of_training}):
        if find_difference(fact, saved["info"][fact], dataset.info.get(fact), EXACT):
            raise InputError(
                f"This data has another {fact} than the run's, so the model would misread it. "
                f"Use the run's {fact} if a dataset key can name it, or else `fastexp predict`."
            )
    if members.examine:
        size = batch_size or config["sampler"].get("batch_size") or config["trainer"]["default_batch_size"]
        rows = np.arange(min(len(items), EXAMINED_BATCHES * size))
        batches = np.array_split(rows, range(size, len(rows), size))
        members.examine(lambda indices: where.move(read_by_index(items, indices)), batches, 1)
    task.eval_batch_size = batch_size or task.eval_batch_size
    log.info(f"Scoring step {saved['step']:,} on the {len(items):,} items of the {split} split")
    scores = Evaluator(task, dataset, where, Ranks(Member()), None).score(split)
    assert scores
    return {f"{split}/{name}": value for name, value in scores.values.items()}


def _open_data(config: dict[str, Any], data: Path | None, changes: Any, split: str | None) -> tuple[Dataset, str]:
    node = config["dataset"]
    is_of_datasets = "val" in DatasetMembers(Component("dataset", node).target).lazy_arguments
    if data and is_of_datasets:
        node = node | {split or "test": _node_in(data)}
    elif data:
        node = node | {"path": str(data), "store": None}
    for key, value in sorted(flatten(changes.get("dataset", {})).items(), key=lambda x: "_target_" not in x[0]):
        node = _with_key(node, key.split("."), value)
    component = Component("dataset", node).given({"cache_dir": config["cache_dir"]})
    component.check([])
    dataset: Dataset = component.build()
    if is_of_datasets:  # The training data need not be there.
        splits = [name for name in ("val", "test") if node.get(name)]
    else:
        prepared = dataset.prepare()
        splits = list(prepared.splits)
        for note in prepared.notes:
            log.warning(note)
    if split and split not in splits:
        raise InputError(f"The data has no {split} split.")
    return dataset, split or ("test" if "test" in splits else "val")


def _with_key(node: Any, names: list[str], value: Any) -> Any:
    """Return a copy with the value set. Another class does not inherit the arguments of the one that it replaces."""
    first, *rest = names
    if first == "_target_":
        return {first: value}
    return (node or {}) | {first: _with_key((node or {}).get(first), rest, value) if rest else value}


def export(checkpoint: Path, folder: Path, *, merge: bool) -> None:
    """Write the model's files into an empty folder."""
    saved = _load(checkpoint)
    model: Any = _build_task(saved, Device.named("cpu"), ()).model
    is_peft = hasattr(model, "peft_config") and hasattr(model, "merge_and_unload")
    if merge and not is_peft:
        raise InputError(f"--merge is for a PEFT model, but this is a {type(model).__name__}.")
    if merge:
        model = model.merge_and_unload()
    elif is_peft:
        _check_adapters_hold_all(model, build_model(saved))
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(str(folder))
    else:
        # safetensors refuses tensors that share memory, and a plain `load_state_dict` wants every name.
        weights = {name: x.clone(memory_format=torch.contiguous_format) for name, x in model.state_dict().items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _check_adapters_hold_all(trained: Any, fresh: Any) -> None:
    """Refuse to lose what training has changed outside the adapters, which PEFT does not save."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    for name in trained.peft_config:
        set_peft_model_state_dict(fresh, get_peft_model_state_dict(trained, adapter_name=name), name)
    rebuilt = fresh.state_dict()
    lost = [name for name, weight in trained.state_dict().items() if not weight.equal(rebuilt[name])]
    if lost:
        raise InputError(f"The adapters alone would lose the trained {listing(lost, 3)}. Export with --merge.")


def load_task(checkpoint: Path, device: Device, overrides: Sequence[str] = ()) -> TaskModule:
    """Return the task with its trained model and without its loss. `overrides` are like "task.merge_repeats=true"."""
    return _build_task(_load(checkpoint), device, overrides)


def _load(checkpoint: Path) -> dict[str, Any]:
    if "weights" not in (saved := checkpoints.load(checkpoint)):
        raise InputError(f"{checkpoint} is not a checkpoint.")
    return saved


def _described(source: Path) -> Any:
    """Return a function that builds what a YAML file describes. Any other file stays a path."""
    if source.suffix not in (".yaml", ".yml"):
        return source
    component = Component(source.name, _node_in(source))
    component.check([])
    return component.build


def _node_in(source: Path) -> dict[str, Any]:
    try:
        node: Any = OmegaConf.to_container(OmegaConf.load(io.StringIO(source.read_bytes().decode())), resolve=True)
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError) as error:
        raise InputError(f"Cannot read {source}: {' '.join(str(error).split())}") from error
    if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
        raise InputError(f"{source} must name a Dataset, as in `{{_target_: my_data.Images, split: test}}`.")
    return node


def _parsed(overrides: Sequence[str]) -> Any:
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides)))
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"Cannot read the values of {' '.join(overrides)}.") from error


def _build_task(saved: dict[str, Any], device: Device, overrides: Sequence[str], loss: Any = None) -> TaskModule:
    if wrong := [override for override in overrides if not override.startswith("task.") or "=" not in override]:
        raise InputError(f"Only the task's keys can change after training, as task.KEY=VALUE; not {wrong[0]}.")
    changes, config, facts = _parsed(overrides), saved["config"], saved_facts(saved)
    component = Component("task", config["task"] | changes.get("task", {}))
    # The constructor may have gained keys since the checkpoint was saved.
    settable = {*config["task"], *component.parameters.keys() - {*facts, "model", "loss", "total_steps"}}
    unknown = changes.get("task", {}).keys() - settable
    if unknown:
        raise unknown_key(f"task.{min(unknown)}", sorted(settable))
    component.check([])
    model = build_model(saved)
    task: TaskModule = component.given({**facts, "model": model, "loss": loss}).build()
    weights = checkpoints.weights_to_use(with_frozen(saved, model, "The checkpoint"))
    task.load_state_dict({name: x for name, x in weights.items() if loss is not None or not name.startswith("loss.")})
    return task.to(device.where).eval()
