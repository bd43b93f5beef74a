"""From flags to a Command. A stored run's settings win, and a flag may not contradict them."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

import data
from data import Dataset, InputError, Layout
from records.flags import given_settings
from records.folders import Values, contradiction, name_of, runs_named_by
from records.formats import Checkpoint, load_checkpoint, located
from records.settings import new_dataset

S = TypeVar("S", bound=Any)  # a script's Settings
Preset = Callable[[str, str], S]  # from the names of a preset and of a dataset

# Stage I never depends on these, so they are free to differ in a run that borrows it.
AFTER_ANY_STAGE1 = ("steps2", "batch2", "lr_res", "samples", "features", "save_every")
SAMPLING = (
    "sample_steps",
    "guidance",
    "spread",
)  # settings that decide how a model draws, not what it is


@dataclass(frozen=True)
class Drawing:
    """What --sample is asked for."""

    x1: str | None
    x2: str | None
    n: int | None
    balance: bool
    seed: int
    out: Path


@dataclass(frozen=True)
class Command(Generic[S]):
    settings: S
    given: Values  # the settings that flags named
    folder: Path  # the run's
    start: Checkpoint | None  # what the folder holds, or else what another run lends it
    device: torch.device
    data_dir: Path
    compile: bool = False
    stage1: Path | None = None
    sample: Drawing | None = None

    @property
    def layout(self) -> Layout:
        """That of the stored run, so that sampling needs no images."""
        assert self.start
        return Layout(**self.start["layout"])

    def load_dataset(self) -> Dataset:
        return data.to_train_on(asdict(self.settings), self.data_dir)

    def refuse(self, keys: Collection[str], why: str) -> None:
        """For settings that the method at hand would ignore."""
        if unused := [key for key in keys if key in self.given]:
            raise InputError(f"{', '.join(unused)} would change nothing: {why}")


def read_command(
    parser: argparse.ArgumentParser,
    argv: list[str] | None,
    preset: Preset[S],
    after_stage1: Collection[str],
) -> Command[S]:
    """`after_stage1` names the settings that a run with --stage1 does not inherit."""
    args, usual = parser.parse_args(argv), preset("small", "cmnist")
    given = {"method": usual.method, "model": usual.model}
    given |= given_settings(parser, args, type(usual))
    command = Command(
        usual, given, Path(), None, args.device, args.data_dir, args.compile, args.stage1
    )
    if usual.method != "reweight":
        command.refuse(["evenness"], "it is for baselines.py --method reweight.")
    if args.compile and args.device.type == "mps":
        raise InputError("--compile is for CUDA and the CPU. Leave it out on MPS.")
    if args.sample:
        if args.stage1 or args.compile:
            raise InputError("--stage1 and --compile are for training. Leave them or --sample out.")
        out = args.out or Path("samples")
        drawing = Drawing(
            args.x1, args.x2, given.get("samples"), args.balance, given.get("seed", 0), out
        )
        return to_sample(replace(command, folder=located(args.sample), sample=drawing))
    if args.x1 is not None or args.x2 is not None or args.balance:
        raise InputError("--x1, --x2 and --balance choose what --sample draws. Add --sample RUN.")
    if args.out and (args.out / "checkpoint.pt").exists():
        state = load_checkpoint(args.out)
        if args.stage1 and (args.stage1 / "checkpoint.pt").exists():  # it may have been deleted
            require_same_stage_one(args.out, state, args.stage1)
        return to_resume(command, args.out, state)
    return to_train(command, args.out, preset, after_stage1)


def stored_settings(command: Command[S], run: Path, state: Checkpoint, but: Collection[str]) -> S:
    """A run's own settings, provided that the given ones agree. Those in `but` need not."""
    kind = type(command.settings)
    if state.get("only_samples") and not command.sample:
        raise InputError(f"{run} holds only what sampling needs. Use it with --sample.")
    must_agree = {key: value for key, value in command.given.items() if key not in but}
    if difference := contradiction(state, must_agree, asdict(kind())):
        raise InputError(
            f"{run} has other settings: {difference}. Leave that out, or name another folder."
        )
    return kind(**state["settings"])


def to_sample(command: Command[S]) -> Command[S]:
    run, given = command.folder, command.given
    state = load_checkpoint(run)
    method, model = state["settings"]["method"], state["settings"]["model"]
    if (method, model) != (given["method"], given["model"]):
        script = f"{model}.py" if method == "proregen" else "baselines.py"
        script = "python -m beyond.edit" if model == "edit" else script
        raise InputError(f"{run} is a {method} {model} run. Sample it with {script}.")
    s = stored_settings(command, run, state, but=("seed", "samples", *SAMPLING))
    if state["step"] < s.steps1 + s.steps2:
        raise InputError(f"{run} has not finished training. Resume that run first.")
    s = replace(s, **{key: given[key] for key in SAMPLING if key in given})
    return replace(command, settings=s, start=state)


def is_carried_on(state: Checkpoint, given: Values) -> bool:
    return "summed_from" not in state and given.get("steps2", 0) > state["settings"]["steps2"]


def to_resume(command: Command[S], run: Path, state: Checkpoint) -> Command[S]:
    longer = {"steps2": command.given["steps2"]} if is_carried_on(state, command.given) else {}
    s = stored_settings(command, run, state, but=longer)
    return replace(command, settings=replace(s, **longer), folder=run, start=state)


def stage_one_of(run: Path, state: Checkpoint, steps: int) -> Checkpoint:
    """A run's state, as it was when its stage I ended."""
    if state["step"] < steps:
        raise InputError(f"--stage1 {run} has not finished stage I. Resume that run first.")
    log = [row for row in state["log"] if row["stage"] == "I"]
    weights = {name: w for name, w in state["weights"].items() if name.startswith("mjr.")}
    seconds = log[-1]["seconds"] if log else 0.0
    return state | {"weights": weights, "step": steps, "seconds": seconds, "log": log}


def require_same_stage_one(run: Path, state: Checkpoint, source: Path) -> None:
    ours, theirs = state["weights"], load_checkpoint(source)["weights"]
    for name in ours:
        if name.startswith("mjr.") and not (
            name in theirs and torch.equal(ours[name], theirs[name])
        ):
            raise InputError(f"{run} has another stage I than {source}. Give --out a new folder.")


def to_train(
    command: Command[S], out: Path | None, preset: Preset[S], after_stage1: Collection[str]
) -> Command[S]:
    """A new run, unless runs/ holds this command's own already."""
    source, fixed = command.stage1, dict(command.given)
    if source and (source / "checkpoint.pt").exists():
        state = load_checkpoint(source)
        theirs = stored_settings(command, source, state, but=after_stage1)
        fixed |= {key: value for key, value in asdict(theirs).items() if key not in after_stage1}
        steps = theirs.steps1 if "steps2" in after_stage1 else theirs.steps1 + theirs.steps2
        command = replace(command, start=stage_one_of(source, state, steps))
    usual = preset(fixed.get("preset", "small"), fixed.get("dataset", "cmnist"))
    named = new_dataset(fixed)
    command = replace(command, settings=replace(usual, **fixed | named))

    if not out:
        if own := own_run(command, fixed, after_stage1):
            return to_resume(command, *own)
        if not source and (shorter := shorter_run(command)):  # carried on in a folder of its own
            command = to_resume(command, *shorter)
    if source and not command.start:
        load_checkpoint(source)  # which says what is wrong with it
    return replace(command, folder=out or new_folder(command, fixed, usual))


def own_run(
    command: Command, fixed: Values, after_stage1: Collection[str]
) -> tuple[Path, Checkpoint] | None:
    """The run that this command began, perhaps under other presets."""
    values, keys = asdict(command.settings), set(fixed)
    defaults, is_gone = asdict(type(command.settings)()), command.stage1 and not command.start
    if is_gone:  # what the source fixed is in the name too, and is no longer known
        keys |= values.keys() - set(after_stage1)
    if "summed_from" in (command.start or {}):  # its steps are not those of any flag
        fixed = {key: value for key, value in fixed.items() if key not in ("steps1", "steps2")}
    for run, state in runs_named_by(values, keys):
        has_another_source = is_gone and state.get("stage1") not in (None, str(command.stage1))
        if not has_another_source and not contradiction(state, fixed, defaults):
            return run, state
    return None


def shorter_run(command: Command) -> tuple[Path, Checkpoint] | None:
    """The finished run that differs from this command only by a shorter stage II."""
    given, defaults = command.given, asdict(type(command.settings)())
    others = {key: value for key, value in given.items() if key != "steps2"}
    shorter = [
        (run, state)
        for run, state in runs_named_by(asdict(command.settings), given)
        if is_carried_on(state, given)
        and not contradiction(state, others, defaults)
        and (run / "results.json").exists()
        and "stage1" not in state
    ]
    return max(shorter, key=lambda found: found[1]["step"], default=None)


def new_folder(command: Command, fixed: Values, usual: Any) -> Path:
    """Named after what differs from the preset."""
    values = asdict(command.settings)
    changed = [key for key in fixed if fixed[key] != getattr(usual, key)]
    if values.get("variant") == "plus":  # which has a preset of its own
        changed.append("variant")
    folder = name_of(values, changed)
    if (folder / "checkpoint.pt").exists():  # a run under an earlier preset has that name
        folder = name_of(
            values, [*changed, *command.given, *(["steps1"] if command.stage1 else [])]
        )
    return folder
