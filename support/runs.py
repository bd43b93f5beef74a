"""A run's folder: its checkpoint, its results, and the weights that a model takes from it."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from support.errors import InputError, as_typed, imported
from support.files import load_tensors, save_tensors, write_whole
from support.flags import Values
from support.settings import short_hash

from torch import nn

Record = dict[str, Any]  # a checkpoint or a result: either has "format" and "settings"

FORMAT = 5
IMAGES = "images.json"  # of a run on own images: what it read


def older() -> Any:
    """It is imported here, so that only a run of an earlier format loads it."""
    return imported("legacy.runs", "a run of an earlier format")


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
    if lacking := {"settings", "layout", "step", "weights"} - state.keys():
        raise InputError(f"{path} is damaged: it has no {min(lacking)}. {remedy}")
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


def is_scored(run: Path, scoring: str) -> bool:
    """By the code with this hash. Results of an earlier format stand as they are."""
    results = load_results(run) if (run / "results.json").exists() else None
    return results is not None and (
        results["format"] < FORMAT or results["scoring_code"] == scoring
    )


def keep_earlier_results(run: Path) -> None:
    """Before a run is scored again by other code."""
    if (path := run / "results.json").exists():
        write_whole(run / f"earlier-results-{short_hash(path.read_text())}.json", path.read_bytes())


def is_same_source(stored: str | None, found: str) -> bool:
    return stored in (None, found) or older().is_same_source(stored, found)


def is_same_set(stored: Any, found: Any) -> bool:
    """Of two layouts."""
    is_alike = replace(stored, source=found.source) == found
    return is_alike and is_same_source(stored.source, found.source)


def new_state(layout: Values, s: Any, start: Record) -> Record:
    """What a notebook starts from: an empty one, with whatever a command has found."""
    empty = {"format": FORMAT, "step": 0, "seconds": 0.0, "log": [], "optimisers": []}
    return empty | {"layout": layout, **start, "settings": asdict(s)}


def stage_one(state: Record) -> Values:
    return {name: w for name, w in state["weights"].items() if name.startswith("mjr.")}


class NotStored(nn.Module):
    """In place of a network that an export left out, so that nobody calls it untrained."""

    def forward(self, *args: object, **kwargs: object) -> None:
        raise InputError("this run holds only what sampling needs. Train one to get this network.")


def load_weights(model: nn.Module, state: Record) -> None:
    """Strictly, except that a borrowed stage I has no stage II, and an export lacks networks."""
    if "weights" not in state:
        return
    if state.get("only_samples"):
        stored = {tuple(name.split(".")[:2]) for name in state["weights"]}
        for stage, part in model.named_children():
            for name, net in list(part.named_children()):
                if net.state_dict() and (stage, name) not in stored:
                    setattr(part, name, NotStored())
    own = model.state_dict() if state.get("only_stage1") else {}
    fresh = {name: w for name, w in own.items() if not name.startswith("mjr.")}
    try:
        model.load_state_dict(fresh | state["weights"])
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(
            f"the stored weights do not fit this code's networks: {cause} "
            "Use the code that trained them, or restore the file."
        ) from None


def require_discrete(settings: Values) -> None:
    if settings.get("model") == "continuous":
        command = as_typed("beyond.continuous")
        raise InputError(f"this is for discrete attributes. For continuous ones, use: {command}")
