"""From the command line to jobs, through Hydra."""

import copy
import math
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, cast

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException
from yaml import YAMLError

from fastexp.config.options import built_in_groups, refuse_shadowed
from fastexp.config.saved import freeze, resolve
from fastexp.config.schema import (
    Config,
    check_something_is_varied,
    describe_omegaconf_error,
    not_a_pair,
    parse_config,
    unknown_key,
)
from fastexp.jobs.hydra_compat import Callback, as_override_value, planned_overrides, root_of, run_hydra, swept_values
from fastexp.jobs.resuming import place_in_sweep, rerun_arguments, rewrite_arguments
from fastexp.jobs.schedulers import earlier_folder, following, note_folder, requeueing, stop_file
from fastexp.runs.folder import RunFolder
from fastexp.runs.plan import PLAN_FILE, PlannedJob, add_to_plan, read_plan
from fastexp.support.config_keys import COMPONENTS, find_pairs, quoted
from fastexp.support.errors import InputError, suggest
from fastexp.support.files import atomic_write
from fastexp.support.machine import torchrun_size
from fastexp.support.outputs import overwriting, refuse_foreign, refuse_url
from fastexp.support.secrets import forgetting_secrets, hidden, masked
from fastexp.support.signals import interruption
from fastexp.support.terminal import log, logging_to, waiting_for

HYDRAS_RECORD = "multirun.yaml"


@contextmanager
def taking_sweep_folder(folder: Path) -> Iterator[None]:
    """Stop if the sweep would overwrite someone's files, and wait for any other sweep that is at work in the folder."""
    record, plan = folder / HYDRAS_RECORD, folder / PLAN_FILE
    refuse_foreign(
        [] if record.is_file() and re.search(rb"fastexp\S*\.SweepCallback", record.read_bytes()) else [record]
    )
    with waiting_for(folder / ".sweep.lock", f"another sweep to finish in {folder}"):
        try:
            read_plan(folder)
        except (InputError, FileNotFoundError):
            refuse_foreign([plan])
            plan.unlink(missing_ok=True)
        try:
            yield
        finally:
            hide_in_hydras_record(folder)


def hide_in_hydras_record(folder: Path) -> None:
    """Hydra saves the config as it was written, with any secret that a YAML file spells out."""
    with suppress(OSError):
        text = (folder / HYDRAS_RECORD).read_text(encoding="utf-8")
        if masked(text) != text:
            with atomic_write(folder / HYDRAS_RECORD, follow_link=False) as file:
                file.write(masked(text).encode())


FLAGS_WITH_VALUES = {"--config-dir", "-cd", "--config-name", "-cn", "--config-path", "-cp"}
LOCAL_LAUNCHERS = ("BasicLauncher", "JoblibLauncher", "LocalLauncher")
"""Any other may run a job on another machine, where the command's process cannot be watched."""


@dataclass(frozen=True)
class Job:
    folder: Path
    config: dict[str, Any]
    overrides: list[str]
    in_sweep: bool
    resumes: bool = False
    launch: str | None = None
    """Tells the jobs of this command from those that were in the sweep's folder before."""
    command_line: Sequence[str] = ()
    number: int | None = None
    """Within its launch of a sweep."""
    direction: str | None = None
    """Either "minimize" or "maximize", under a sweeper that searches, such as Optuna's."""
    original: Path | None = None
    """The run whose saved config this job was composed from."""


@dataclass(frozen=True)
class Sweep:
    folder: Path
    is_local: bool
    n_refused: int = 0
    """Jobs that never started, and so left no folder."""
    n_begun: int = 1
    is_search: bool = False


class SweepCallback(Callback):
    """Tells the command where a sweep went, and refuses a bad value before the first job rather than in the last."""

    started: ClassVar[Sweep | None] = None
    launch: ClassVar[str] = ""
    typed: ClassVar[Sequence[str]] = ()
    checks: ClassVar[Sequence[Callable[[Path], object]]] = ()
    held: ClassVar[ExitStack]
    """What the command keeps until it ends."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with _exiting():
            refuse_url("hydra.run.dir", config.hydra.run.dir)

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir).absolute()
        with _exiting():
            refuse_url("hydra.sweep.dir", config.hydra.sweep.dir)
            if RunFolder(folder).config_file.exists():
                raise InputError(f"{folder} already holds a single run. Choose another folder for the sweep.")
            is_search = _direction(config.hydra) is not None
            if torchrun_size():
                raise InputError("torchrun takes one run. In a sweep, set trainer.ranks instead.")
            for variant in _single_changes(config):
                if "${hydra:" not in OmegaConf.to_yaml(variant):  # Such a value exists only inside a job.
                    parse_config(hidden(resolve(variant), OmegaConf.to_container(variant)))
            grid = planned_overrides(config.hydra.sweeper, _as_typed(config.hydra.overrides.task))
            self.held.enter_context(overwriting(config.overwrite, "overwrite=true"))
            self.held.enter_context(taking_sweep_folder(folder))
            for check in self.checks:
                check(folder)
            add_to_plan(folder, self.launch, {k: PlannedJob(list(map(masked, words))) for k, words in enumerate(grid)})
        SweepCallback.started = Sweep(folder, _is_local(config.hydra), is_search=is_search)
        note_folder(self.typed, folder)
        if _is_local(config.hydra) and not config.hydra.launcher._target_.endswith(".BasicLauncher"):
            interruption.pass_on = stop_file(folder, self.launch).touch


@contextmanager
def _exiting() -> Iterator[None]:
    # In a callback, Hydra would turn an exception into a warning.
    try:
        yield
    except (InputError, HydraException, OSError) as error:
        log.error(str(error))
        sys.exit(1)


@dataclass(frozen=True)
class _Command:
    """Hydra's task. A launcher may pickle it, and call it in another process or on another machine."""

    run: Callable[[Job], float | None]
    line: list[str]
    resumes: bool
    swept_keys: set[str]
    launch: str
    pid: int
    original: Path | None

    def __call__(self, composed: DictConfig) -> float | None:
        settings = HydraConfig.get()
        with chdir(settings.runtime.cwd), logging_to():
            try:
                if _is_local(settings) and os.getpid() == self.pid:
                    return self._run_job(composed, settings)
                stop = stop_file(Path(settings.sweep.dir).absolute(), self.launch)
                with requeueing(), following(self.pid, stop) if _is_local(settings) else interruption.handled():
                    if not stop.exists():
                        return self._run_job(composed, settings)
                return math.nan
            finally:
                with suppress(OSError):
                    Path(settings.runtime.output_dir).rmdir()  # If it has stayed empty.

    def _run_job(self, composed: DictConfig, settings: Any) -> float | None:
        folder, resumes = Path(settings.runtime.output_dir), self.resumes
        overrides, in_sweep = _as_typed(settings.overrides.task), settings.mode == RunMode.MULTIRUN
        number, direction = (settings.job.num, _direction(settings)) if in_sweep else (None, None)
        sweep = Path(settings.sweep.dir).absolute()
        try:
            refuse_shadowed(settings.runtime.choices, [source.path for source in settings.runtime.config_sources])
            config = freeze(composed)
            overrides, line = list(map(masked, overrides)), list(map(masked, self.line))
            if in_sweep:
                hide_in_hydras_record(sweep)
                swept_keys = self.swept_keys | {key.lstrip("+") for key in settings.sweeper.get("params") or {}}
                check_something_is_varied(config, swept_keys)
                folder, resumes = place_in_sweep(folder, config, swept_keys, self.launch, number)
                planned = PlannedJob(overrides, Path(os.path.relpath(folder, sweep)).as_posix())
                if config["trainer"]["mirror"]:
                    config["trainer"]["mirror"] = f"{config['trainer']['mirror'].rstrip('/')}/{planned.folder}"
                add_to_plan(sweep, self.launch, {settings.job.num: planned})
            else:
                note_folder(SweepCallback.typed, folder)
            job = Job(folder, config, overrides, in_sweep, resumes, self.launch, line, number, direction)
            return self.run(replace(job, original=self.original))
        except InputError as error:
            log.error(str(error))
            if not in_sweep:
                sys.exit(1)  # If this raised, Hydra would print a preamble of its own.
            add_to_plan(
                sweep,
                self.launch,
                {settings.job.num: PlannedJob(list(map(masked, overrides)), refusal=masked(str(error)))},
            )
            return {"minimize": math.inf, "maximize": -math.inf, None: math.nan}[direction]  # Optuna fails on NaN.


@contextmanager
def running_jobs(run: Callable[[Job], float | None], *checks: Callable[[Path], object]) -> Iterator[Sweep | None]:
    """Call `run` for each job that the command line asks for. What it returns is a Hydra sweeper's objective.

    Then yield the sweep, if there is one. Its folder and the config's secrets are held until the block ends.
    `checks` get a sweep's folder before its first job, and may refuse it.
    """
    with ExitStack() as SweepCallback.held, forgetting_secrets():
        SweepCallback.checks = checks
        SweepCallback.held.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [sys.argv[0], *map(_without_secrets, sys.argv[1:])]  # Hydra, launchers and trackers all save it.
        yield _run_jobs(run)


def _without_secrets(argument: str) -> str:
    key = argument.partition("=")[0]
    if key.lstrip("+").startswith("hydra.") or "${" in argument:  # Hydra must see these as they are.
        return argument
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:  # A flag, or a mistake that Hydra will name.
        return argument
    values = list(swept_values(override)) if override.is_choice_sweep() else [override.value()]
    changed = [hidden(value, key=override.key_or_group) for value in values]
    return argument if changed == values else f"{key}={','.join(map(as_override_value, changed))}"


def _run_jobs(run: Callable[[Job], float | None]) -> Sweep | None:
    (arguments, resumed), launch = rewrite_arguments(sys.argv[1:]), uuid.uuid4().hex
    arguments, original = rerun_arguments(arguments)
    repeatable = [word for word in sys.argv[1:] if not re.match(r"hydra\.(run|sweep)\.dir=", word)]
    line = [] if resumed else ["python", "-m", f"fastexp.{Path(sys.argv[0]).stem}", *repeatable]
    if not resumed and (earlier := earlier_folder(sys.argv[1:])):
        arguments = [*arguments, f"hydra.run.dir={quoted(earlier)}", f"hydra.sweep.dir={quoted(earlier)}"]
        resumed = earlier if RunFolder(earlier).config_file.exists() else None
    swept_keys = {word.lstrip("+").partition("=")[0] for word in arguments if re.search(r"=.*[,(]", word)}
    command = _Command(run, line, resumed is not None, swept_keys, launch, os.getpid(), original)

    def task(composed: DictConfig) -> float | None:  # Hydra wants a function.
        return command(composed)

    ConfigStore.instance().store(name="schema", node=Config)
    SweepCallback.started, SweepCallback.launch, SweepCallback.typed = None, launch, sys.argv[1:]
    with interruption.handled():
        try:
            run_hydra(task, _tidy_arguments(arguments))
        except Exception as error:
            if interruption.requested:  # The launcher's complaint about a job that the signal has ended.
                raise KeyboardInterrupt from error
            if isinstance(error, UnicodeDecodeError):
                raise InputError(f"A YAML file of your config is not UTF-8: {error}.") from error
            if isinstance(error, ValueError) and str(error).startswith("Config group override"):
                raise InputError("A config group takes the name of an option, and cannot be null.") from error
            if isinstance(error, HydraException | OmegaConfBaseException | YAMLError):
                raise _explain(error) from error
            raise
    sweep: Sweep | None = SweepCallback.started
    if sweep is None:
        return None
    stop_file(sweep.folder, launch).unlink(missing_ok=True)
    if interruption.requested:
        raise KeyboardInterrupt
    jobs = read_plan(sweep.folder)[launch].values()
    n_refused = sum(job.refusal is not None for job in jobs)
    return replace(sweep, n_refused=n_refused, n_begun=len(jobs) - n_refused)


def _is_local(settings: Any) -> bool:
    return settings.launcher._target_.rpartition(".")[2] in LOCAL_LAUNCHERS


def _direction(settings: Any) -> str | None:
    direction = settings.sweeper.get("direction")
    if OmegaConf.is_list(direction):
        if len(direction) != 1:
            raise InputError("hydra.sweeper.direction takes one value, since a job has one objective.")
        direction = direction[0]
    return None if direction is None else str(getattr(direction, "name", direction))


def _tidy_arguments(arguments: list[str]) -> list[str]:
    """Hydra wants its overrides side by side, and refuses the customary `+` of an experiment that has a default."""
    overrides, flags = [], []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if re.match(r"~|[^-].*=", argument) and previous not in FLAGS_WITH_VALUES:
            overrides.append(re.sub(r"^\+experiment=", "experiment=", argument))
        else:
            flags.append(argument)
    if any(re.match(rf"({'|'.join(built_in_groups())})=.*[,(]", word) for word in overrides):
        overrides = list(map(_as_sweep, overrides))
    return overrides + flags


def _as_sweep(override: str) -> str:
    """Write a component's override as a sweep of one value.

    Hydra tries a plain override on a swept group's default option, which may lack the key. It does not try a sweep.
    """
    key, _, value = override.partition("=")
    if key.partition(".")[0] not in COMPONENTS or "." not in key or not value:
        return override
    is_sweep = OverridesParser.create().parse_override(override).is_sweep_override()
    return override if is_sweep else f"{key}=choice({value})"


def _as_typed(overrides: Any) -> list[str]:
    """Iterating over Hydra's list would resolve any `${...}` in it."""
    return cast(list[str], OmegaConf.to_container(overrides, resolve=False))


def _single_changes(config: DictConfig) -> Iterator[DictConfig]:
    """Yield the config of a sweep without its swept keys, and then with each value of each of them alone."""
    yield config
    for override in OverridesParser.create().parse_overrides(_as_typed(config.hydra.overrides.task)):
        if override.is_choice_sweep() and override.key_or_group not in config.hydra.runtime.choices:
            for value in swept_values(override):
                variant = copy.deepcopy(config)
                try:
                    OmegaConf.update(variant, override.key_or_group, value, force_add=True)
                except OmegaConfBaseException as error:
                    raise InputError(describe_omegaconf_error(error)) from error
                yield variant


def _explain(error: Exception) -> InputError:
    """Return Hydra's error, without the search paths and the advice to add a `+`."""
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = str(error.missing_cfg_file).rpartition("/")
        hint = suggest(option, error.options)
        return InputError(f"There is no {group}={option}.{hint} The options are: {', '.join(error.options)}.")
    if isinstance(error, OverrideParseException):
        return InputError(
            f"Cannot read the override {error.override}. Write key=value; a value that holds , = ( [ ~ or "
            "non-ASCII letters needs inner quotes, as in \"dataset.path='/a,b'\"."
        )
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError) and isinstance(cause.parent_node, DictConfig):
        key, node = str(cause.full_key), cause.parent_node
        if key.endswith(".impl"):
            return not_a_pair(key.removesuffix(".impl"), find_pairs(root_of(node)))
        return unknown_key(key, map(str, node))
    if isinstance(cause, OmegaConfBaseException):
        return InputError(describe_omegaconf_error(cause))
    return InputError(str(error).partition("Config search path")[0].strip())
