"""A run's folder: its name, its two records, and what a command will do in it."""

import inspect
import json
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from support.errors import InputError, as_typed, from_beyond
from support.files import load_tensors, save_tensors, write_whole
from support.flags import Values
from support.settings import Options, Reading, marked, settled, short_hash, short_name

from torch import nn

Record = dict[str, Any]  # a checkpoint or a result: either has "format" and "settings"
Preset = Callable[[str, str], Any]  # a script's Settings, from the names of a preset and a dataset

FORMAT = 5
TWO_STAGES = ("proregen", "published", "plus")  # the methods that share a backbone

# ------------------------------------------------------------------------------------------------
# checkpoint.pt and results.json


def older() -> Any:
    """It is imported here, so that only a run of an earlier format loads it."""
    return from_beyond("old_runs", "a run of an earlier format")


def require_known_format(record: Record, where: object) -> Record:
    if record["format"] not in range(1, FORMAT + 1):
        raise InputError(f"{where} has format {record['format']}, not {FORMAT}. Update ProReGen.")
    return record


def save_checkpoint(run: Path, state: Record) -> None:
    save_tensors(run / "checkpoint.pt", state)
    write_whole(run / "log.jsonl", "".join(json.dumps(row) + "\n" for row in state["log"]).encode())


def load_checkpoint(run: Path) -> Record:
    """In today's terms, whatever its format. The file stays as it is."""
    path, remedy = run / "checkpoint.pt", "Restore it, or train into a new --out."
    if not path.is_file():
        raise InputError(f"{run} holds no checkpoint.pt. Restore it, or name another folder.")
    stamp, state = saved_at(run), load_tensors(path, remedy)
    if not isinstance(state, dict) or "format" not in state:
        raise InputError(f"{path} is damaged, or is another program's. {remedy}")
    state = require_known_format(state, path) | {"saved_at": stamp}
    return state if state["format"] == FORMAT else older().upgraded(state)


def save_results(path: Path, results: Record) -> Record:
    results = {"format": FORMAT} | results
    write_whole(path, (json.dumps(results, indent=2) + "\n").encode())
    return results


def load_results(run: Path) -> Record:
    path = run / "results.json"
    if not path.exists():
        raise InputError(f"{run} holds no finished run. Check the path, or let its training end.")
    try:
        results = json.loads(path.read_bytes())
        results["format"], results["settings"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it and repeat the run's command.") from error
    return require_known_format(results, path)


def located(run: Path) -> Path:
    """assets/pretrained/gan and its like are found from any folder."""
    is_shipped = run.parts[:-1] == ("assets", "pretrained") and not run.exists()
    return Path(__file__).resolve().parent.parent / run if is_shipped else run


def has_run(folder: Path | None) -> bool:
    return folder is not None and (folder / "checkpoint.pt").exists()


def saved_at(run: Path) -> int | None:
    return (run / "checkpoint.pt").stat().st_mtime_ns if has_run(run) else None


def is_trained(state: Record) -> bool:
    return state["step"] >= state["settings"]["steps1"] + state["settings"]["steps2"]


def is_finished(run: Path, state: Record, scoring: str) -> bool:
    """Trained, and scored by the code with this hash. Results before format 4 do not record one."""
    has_results = is_trained(state) and (run / "results.json").exists()
    return has_results and load_results(run).get("scoring_code", scoring) == scoring


def is_for_training(weight: str, settings: Values) -> bool:
    """Whether sampling does without this weight."""
    parts = {"vae": (".E.",), "gan": (".G.", ".D.")}.get(settings["model"], ())
    return any(part in weight for part in parts)


def load_weights(model: nn.Module, state: Record) -> None:
    """Strictly, except that a borrowed stage I has no stage II, and an export no critics."""
    if "weights" not in state:
        return

    def may_lack(name: str) -> bool:
        if state.get("only_stage1"):
            return not name.startswith("mjr.")
        return bool(state.get("only_samples")) and is_for_training(name, state["settings"])

    fresh = {name: w for name, w in model.state_dict().items() if may_lack(name)}
    try:
        model.load_state_dict(fresh | state["weights"])
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(
            f"the stored weights do not fit this code's networks: {cause} "
            "Use the code that trained them, or restore the file."
        ) from None


def typed(train: Callable[..., None], settings: Values, words: list[str]) -> str:
    """A run's command. A copy of a script goes by its own name."""
    folder, dot, _ = module_of(settings).rpartition(".")
    return as_typed(folder + dot + Path(inspect.getfile(train)).stem, *words)


def require_discrete(settings: Values) -> None:
    if settings.get("model") == "continuous":
        command = as_typed("beyond.continuous")
        raise InputError(f"this is for discrete attributes. For continuous ones, use: {command}")


def module_of(settings: Values) -> str:
    """The script that a run belongs to."""
    if settings["model"] in ("edit", "continuous"):
        return f"beyond.{settings['model']}"
    if settings["method"] == "proregen":
        return settings["model"]
    return f"beyond.{settings['method']}" if settings["method"] in TWO_STAGES else "baselines"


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
    is_taken = has_run(plain) and not made_of.items() <= load_checkpoint(plain).items()
    return own if is_taken else plain


# ------------------------------------------------------------------------------------------------
# From flags to a Command. A stored run's settings win, and a flag may not contradict them.


@dataclass(frozen=True)
class Command:
    settings: Any
    given: Values  # the settings that flags named
    options: Any
    folder: Path  # the run's
    start: Record  # what the folder holds, or what another run lends it, or only the new run's code


def new_state(layout: Values, command: Command) -> Record:
    """What a notebook starts from: an empty one, with whatever the command has found."""
    empty = {"format": FORMAT, "step": 0, "seconds": 0.0, "log": [], "optimisers": []}
    return empty | {"layout": layout, **command.start, "settings": asdict(command.settings)}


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


def to_sample(usual: Any, given: Values, options: Options) -> Command:
    assert options.sample
    if options.stage1:
        raise InputError("--stage1 is for training. Leave it or --sample out.")
    run, free = located(options.sample), marked(usual, "sampling")
    state = load_checkpoint(run)
    stored = state["settings"]
    if (stored["method"], stored["model"]) != (usual.method, usual.model):
        command = as_typed(module_of(stored), "--sample", options.sample)
        raise InputError(f"{run} is a {stored['method']} {stored['model']} run. Use: {command}")
    require_agreement(run, stored, given, but={"seed", *free})
    if not is_trained(state):
        raise InputError(f"{run} has not finished training. Resume that run first.")
    state["settings"] = stored | {key: given[key] for key in free & given.keys()}
    return Command(settings_from(usual, state["settings"]), given, options, run, state)


def to_resume(usual: Any, given: Values, options: Options, run: Path, code: str) -> Command:
    state = load_to_train(run)
    if "as_stored" in state and not is_trained(state):
        state = older().resumed(state, given) | {"code": code}
    stored = state["settings"]
    if "as_stored" not in state and given.get("steps2", 0) > stored["steps2"]:
        stored = stored | {"steps2": given["steps2"]}  # it is carried on
    require_agreement(run, stored, given)
    if options.stage1 and has_run(options.stage1):  # it may have been deleted since
        theirs = stage_one(load_to_train(options.stage1))
        if not all(w.equal(state["weights"].get(name, w[None])) for name, w in theirs.items()):
            raise InputError(f"{run} has another stage I than {options.stage1}. Change --out.")
    if state.get("code") != code:
        print(
            f"note: {run} was begun by other code than this. For a new run, change --out.",
            file=sys.stderr,
        )
    return Command(settings_from(usual, stored), given, options, run, state)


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


def stage_one(state: Record) -> Values:
    return {name: w for name, w in state["weights"].items() if name.startswith("mjr.")}


def borrowed(source: Path, usual: Any, given: Values, has_stage_two: bool) -> tuple[Values, Record]:
    """The settings that a run's stage I had, and its state when that ended."""
    state = load_to_train(source)
    theirs, own = state["settings"], marked(usual, "sampling")
    if has_stage_two:
        own |= marked(usual, "stage II")
    own |= theirs.keys() - asdict(usual).keys()
    if {theirs["method"], usual.method} <= set(TWO_STAGES):
        own.add("method")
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


def command_for(
    preset: Preset, given: Values, options: Options, code: str, has_stage_two: bool
) -> Command:
    usual = preset("small", "cmnist")
    given = {"method": usual.method, "model": usual.model} | given
    if options.sample:
        return to_sample(usual, given, options)
    if options.x1 is not None or options.x2 is not None or options.balance:
        raise InputError("--x1, --x2 and --balance choose what --sample draws. Add --sample RUN.")
    if (given["method"], given["model"]) != (usual.method, usual.model):
        raise InputError(f"--method and --model are for {as_typed('baselines')}.")
    if options.out and has_run(options.out):
        return to_resume(usual, given, options, options.out, code)

    fixed, start = dict(given), {"code": code, "stage1_code": code}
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
