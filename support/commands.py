"""From flags to a Command: a run's settings, its folder, and what it starts from."""

import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from support.errors import InputError, as_typed
from support.flags import Values
from support.runs import (
    FORMAT,
    Record,
    has_run,
    is_trained,
    load_checkpoint,
    load_results,
    located,
    older,
    stage_one,
)
from support.settings import Options, Reading, marked, settled, short_hash, short_name

Preset = Callable[[str, str], Any]  # a script's Settings, from the names of a preset and a dataset

# ------------------------------------------------------------------------------------------------
# A run's name


def changes(s: Any, usual: Any) -> list[str]:
    """The settings that are not the preset's, other than those that open every name."""
    usual = replace(usual, dataset=s.dataset, corr=s.corr, size=s.size, seed=s.seed)
    usual = replace(usual, **{field.name: getattr(s, field.name) for field in fields(Reading)})
    return [f"{key}={value}" for key, value in asdict(s).items() if value != getattr(usual, key)]


def code_label(record: Record) -> str:
    """For a folder's name and a report's row: one hash of the code of both stages."""
    return "code=" + short_hash({key: record.get(key) for key in ("code", "stage1_code")})


def default_folder(s: Any, usual: Any, made_of: Values) -> Path:
    """As in runs/proregen-gan-cmnist-0.99-small-seed0-steps2=300.

    If that holds the run of other code, the name ends in a hash of this code.
    """
    parts = [s.method, s.model, short_name(s), str(s.corr), s.preset, f"seed{s.seed}"]
    plain = Path("runs", "-".join(parts + changes(s, usual)))
    if len(plain.name.encode()) > 240:  # a file system allows 255 bytes, and the hash may follow
        plain = Path("runs", "-".join([*parts, short_hash(changes(s, usual))]))
    own = plain.with_name(f"{plain.name}-{code_label(made_of)}")
    if has_run(own):
        return own
    if not has_run(plain):
        return plain
    load = load_results if (plain / "results.json").exists() else load_checkpoint  # it is quicker
    return plain if made_of.items() <= load(plain).items() else own


# ------------------------------------------------------------------------------------------------
# From flags to a Command. A stored run's settings win, and a flag may not contradict them.


@dataclass(frozen=True)
class Command:
    settings: Any
    given: Values  # the settings that flags named
    options: Any
    folder: Path  # the run's
    start: Record  # what the folder holds, or what another run lends it, or only the new run's code
    longer: Path | None = None  # where a finished run is carried on, until that is whole


def require_agreement(run: Path, stored: Values, given: Values, but: Collection[str] = ()) -> None:
    for key, value in given.items():
        if key not in but and stored.get(key) != value:
            raise InputError(
                f"{run} has other settings: {key} is {stored.get(key)} there and {value} here. "
                "Leave that out, or name another folder."
            )


def settings_from(usual: Any, stored: Values) -> Any:
    """One of another script's runs, which may lend its stage I, has settings that this lacks."""
    return replace(usual, **{key: value for key, value in stored.items() if hasattr(usual, key)})


def load_to_train(run: Path) -> Record:
    state = load_checkpoint(run)
    if state.get("only_samples"):
        raise InputError(f"{run} holds only what sampling needs. Use it with --sample.")
    return state


def to_sample(usual: Any, given: Values, options: Options, maker: Values) -> Command:
    assert options.sample
    if options.stage1:
        raise InputError("--stage1 is for training. Leave it or --sample out.")
    run, free = located(options.sample), marked(usual, "sampling")
    state = load_checkpoint(run)
    stored = state["settings"]
    script = state.get("script") or maker["script"]
    command = as_typed(script, "--sample", options.sample)
    if (stored["method"], stored["model"]) != (usual.method, usual.model):
        raise InputError(f"{run} is a {stored['method']} {stored['model']} run. Use: {command}")
    if script != maker["script"] and state["code"] != maker["code"] and not options.anyway:
        raise InputError(f"{run} is another script's. Use: {command}, or give --anyway.")
    require_agreement(run, stored, given, but={"seed", *free})
    if not is_trained(state):
        raise InputError(f"{run} has not finished training. Resume that run first.")
    state["settings"] = stored | {key: given[key] for key in free & given.keys()}
    return Command(settings_from(usual, state["settings"]), given, options, run, state)


def to_resume(usual: Any, given: Values, options: Options, run: Path, code: str) -> Command:
    state, longer = load_to_train(run), None
    if "as_stored" in state and not is_trained(state):
        state = older().resumed(state, given)
    stored = state["settings"]
    # --steps2 may move the end to any step that lies ahead.
    steps2 = given.get("steps2", stored["steps2"])
    if "as_stored" not in state and stored["steps1"] + steps2 > state["step"]:
        stored = stored | {"steps2": steps2}
        if is_trained(state):  # it stays as it is, until the longer run is whole
            longer = run / f"steps2={steps2}"
            state = load_to_train(longer) if has_run(longer) else state | {"saved_at": None}
    require_agreement(run, stored, given)
    if options.stage1 and has_run(options.stage1):  # it may have been deleted since
        theirs = stage_one(load_to_train(options.stage1))
        if not all(w.equal(state["weights"].get(name, w[None])) for name, w in theirs.items()):
            raise InputError(f"{run} has another stage I than {options.stage1}. Change --out.")
    if code not in (state.get("code"), state.get("resumed_by")):
        is_finished = not longer and (run / "results.json").exists()
        if is_finished and state["format"] == FORMAT and not options.where:
            raise InputError(f"{run} holds the scores of other code than this. Change --out.")
        print(f"note: {run} was begun by other code. For a new run, change --out.", file=sys.stderr)
        if longer or not is_trained(state):  # from here on it is the work of neither alone
            state |= {"code": short_hash([state.get("code"), code]), "resumed_by": code}
    return Command(settings_from(usual, stored), given, options, run, state, longer)


def method_and_model(values: Values, methods: Collection[str]) -> tuple[Any, Any]:
    """For a script with several of them: as its flags say, or else the run that they name."""
    named = [
        located(Path(values[k]).expanduser()) for k in ("sample", "out", "stage1") if values.get(k)
    ]
    stored: Values = next((load_checkpoint(run)["settings"] for run in named if has_run(run)), {})
    if values.get("sample"):
        load_checkpoint(named[0])  # which says what is wrong with it
    method = stored.get("method")
    if stored and method not in methods:  # reading the command then names the right script
        method = next(iter(methods))
    model = stored.get("model") if stored.get("model") not in ("edit", "continuous") else None
    return values.get("method") or method, values.get("model") or model


def borrowed(source: Path, usual: Any, given: Values, has_stage_two: bool) -> tuple[Values, Record]:
    """The settings that a run's stage I had, and its state when that ended."""
    state = load_to_train(source)
    theirs, own = state["settings"], marked(usual, "sampling")
    if has_stage_two:
        own |= marked(usual, "stage II")
    own |= theirs.keys() - asdict(usual).keys()
    if has_stage_two and any(name.startswith("res.") for name in state["weights"]):
        own.add("method")  # any two methods with heads can share a backbone
    if given.get("single_stage") or state.get("as_stored", state)["settings"].get("single_stage"):
        raise InputError(
            "a run in a single stage has no stage I to take or lend. Leave --stage1 out."
        )
    require_agreement(source, theirs, given, but=own)
    steps = theirs["steps1"] + (0 if has_stage_two else theirs["steps2"])
    if state["step"] < steps:
        raise InputError(f"--stage1 {source} has not finished stage I. Resume that run first.")
    log = [row for row in state["log"] if row["stage"] == "I"]
    start = {"layout": state["layout"], "weights": stage_one(state), "only_stage1": True}
    start |= {"step": steps, "log": log}
    start |= {"seconds": log[-1]["seconds"] if log else 0.0, "stage1_code": stage_one_code(state)}
    return {key: value for key, value in theirs.items() if key not in own}, start


def stage_one_code(state: Record) -> str:
    return state.get("stage1_code") or state.get("code") or f"format {state['format']}"


def read(
    preset: Preset, given: Values, options: Options, maker: Values, has_stage_two: bool
) -> Command:
    """`maker` has the script's name, and the hash of its code."""
    usual, code = preset("small", "cmnist"), maker["code"]
    given = {"method": usual.method, "model": usual.model} | given
    if options.sample:
        return to_sample(usual, given, options, maker)
    if options.x1 is not None or options.x2 is not None or options.balance:
        raise InputError("--x1, --x2 and --balance choose what --sample draws. Add --sample RUN.")
    if (given["method"], given["model"]) != (usual.method, usual.model):
        raise InputError(f"--method and --model are for {as_typed('baselines')}.")
    if options.out and has_run(options.out):
        return to_resume(usual, given, options, options.out, code)

    fixed, start = dict(given), maker | {"stage1_code": code}
    if options.stage1:
        inherited, lent = borrowed(options.stage1, usual, given, has_stage_two)
        fixed, start = fixed | inherited, start | lent
    usual = preset(fixed.get("preset", "small"), fixed.get("dataset", "cmnist"))
    s = settled(settings_from(usual, fixed))
    made_of = {key: start[key] for key in ("code", "stage1_code")}
    folder = options.out or default_folder(s, usual, made_of)
    if has_run(folder):  # this very command began it, so only --out carries a run on
        return to_resume(usual, given | {"steps2": s.steps2}, options, folder, code)
    return Command(s, given, options, folder, start)
