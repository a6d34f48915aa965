"""The start-up checks that need no component imported, and so no torch."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fastexp.config.schema import IMPLS, Config
from fastexp.support.config_keys import COMPONENTS, FOLLOWS_IMPL, escaped, find_pairs, flatten, has_key
from fastexp.support.errors import InputError, check_choice, check_range, suggest


def parse_config(tree: Mapping[str, Any]) -> Config:
    """Check a resolved config and give it types. Hydra lets any key through that is written with a `+`."""
    _check_keys(tree, Config(), "")
    sections = {key: value for key, value in tree.items() if key not in COMPONENTS}
    try:
        typed = OmegaConf.merge(OmegaConf.structured(Config), escaped(sections), dict.fromkeys(COMPONENTS))
        config = cast(Config, OmegaConf.to_object(typed))
    except OmegaConfBaseException as error:
        raise InputError(describe_omegaconf_error(error)) from error

    check_range("seed", config.seed, at_least=0, below=2**63)
    check_choice("impl", config.impl, IMPLS)
    for section in (config.schedule, config.trainer, config.check, config.compare):
        section.check()
    for group in COMPONENTS:
        node = tree.get(group)
        if node is None:
            raise InputError(
                f"No {group} is set. Give it a class in your YAML file: `{group}: {{_target_: my.Class}}`."
            )
        if not isinstance(node, dict) or not isinstance(node.get("_target_"), str):
            raise InputError(
                f"{group} must be a YAML file with a _target_, not {node!r}. "
                f"A saved run.yaml has no groups to choose from: change its keys, as in {group}.KEY=VALUE."
            )
        setattr(config, group, node)
    for part, impl in find_pairs(tree).items():
        check_choice(f"{part}.impl", impl, IMPLS)
    if isinstance(lr := config.optimizer.get("lr"), int | float):
        check_range("optimizer.lr", lr, at_least=0)
    elif lr is None:  # It stands for the optimizer's own default.
        config.optimizer = {key: value for key, value in config.optimizer.items() if key != "lr"}
    if config.logger is not None and not (isinstance(config.logger, dict) and "_target_" in config.logger):
        raise InputError(
            f"logger must be a YAML file with a _target_, as in logger=tensorboard, not {config.logger!r}."
        )
    return config


def check_something_is_checked(tree: Mapping[str, Any]) -> None:
    pairs = find_pairs(tree)
    if tree["check"]["against"] and str(tree["compare"]["over"]).partition(".")[0] not in COMPONENTS:
        raise InputError("check.against needs compare.over, set to the key of a component in which that run differs.")
    is_checked = "checked" in (*pairs.values(), tree["trainer"]["compile"]) or tree["check"]["against"]
    if not is_checked and (tree["impl"] == "checked" or tree["check"]["settles"]):
        reason = f"each pair has another impl ({', '.join(pairs)})" if pairs else "no part of this run is a pair"
        raise InputError(f"impl=checked has nothing to check: {reason}.")


def check_something_is_varied(saved: Mapping[str, Any], swept_keys: Collection[str]) -> None:
    """Refuse a sweep's job whose verdict would be on an implementation that never ran."""
    pairs, over = find_pairs(saved), saved["compare"]["over"]
    if "impl" in swept_keys and FOLLOWS_IMPL not in pairs.values():
        reason = f"each pair has an impl of its own ({', '.join(pairs)})" if pairs else "no part of this run is a pair"
        raise InputError(
            f"Sweeping impl would vary nothing: {reason}. Write `impl: ${{impl}}` in the YAML of the part to compare."
        )
    if over and not has_key(saved, over):
        raise InputError(f"compare.over: the config has no {over}.{suggest(over, flatten(saved))}")


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    parent, dot, name = key.rpartition(".")
    names = [other for other in known if not other.startswith("_") and other != "hydra"]
    hint = suggest(name, names, prefix=parent + dot)
    return InputError(f"Unknown key {key}.{hint} {parent or 'The top level'} has: {', '.join(names) or 'no keys'}.")


def not_a_pair(part: str, pairs: Iterable[str]) -> InputError:
    others = ", ".join(pair for pair in pairs if pair != part) or "none"
    return InputError(f"{part}.impl cannot be set: this {part} has one implementation. The run's pairs are: {others}.")


def describe_omegaconf_error(error: OmegaConfBaseException) -> str:
    problem = str(error).splitlines()[0].rstrip(".")
    return f"{error.full_key}: {problem}." if error.full_key else f"{problem}."


def _check_keys(node: Mapping[str, Any], defaults: Any, prefix: str) -> None:
    known = [field.name for field in fields(defaults)]
    if removed := [key for key in known if key not in node and key not in COMPONENTS]:
        raise InputError(f"{prefix}{removed[0]} cannot be removed. Give it a value instead.")
    for key, value in node.items():
        if key not in known:
            raise unknown_key(f"{prefix}{key}", known)
        if is_dataclass(section := getattr(defaults, key)) and isinstance(value, Mapping):
            _check_keys(value, section, f"{prefix}{key}.")
