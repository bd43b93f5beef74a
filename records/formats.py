"""checkpoint.pt and results.json: written in today's format, and read in every released one."""

import json
from pathlib import Path
from typing import Any

from data import InputError
from imagesets.files import load_tensors, save_tensors, write_whole

Checkpoint = dict[str, Any]
Record = dict[str, Any]  # a checkpoint or a result: either has "format" and "settings"

FORMAT = 2


def migrated(record: Record, where: object) -> Record:
    """A record of any released format, as today's. The file that it came from stays as it is."""
    if record["format"] == FORMAT:
        return record
    if record["format"] != 1:
        raise InputError(f"{where} has format {record['format']}, not {FORMAT}. Update ProReGen.")
    s = dict(record["settings"])
    if s.get("variant") == "plus":  # format 1 recorded the paper's rate and batch, and used these
        s["lr_res"] = {"gan": 5e-3, "ddpm": 1e-2}[s["model"]]
        s["batch2"] = min(s["batch2"], 16)
        s |= {"lr_critic": 2e-3} if s["model"] == "gan" else {}
    record = record | {"format": FORMAT, "settings": s}
    if s.get("method") in ("naive", "reweight", "causalgan"):  # steps1 held the sum of both stages
        record["summed_from"] = steps_of_format_1(s)
    return record


def steps_of_format_1(s: dict[str, Any]) -> dict[str, int]:
    """The steps that a run's preset had then, which stood in for a flag that was left out."""
    steps1, steps2 = {
        "vae": {"demo": (1500, 600), "small": (6000, 1500), "paper": (30_000, 3000)},
        "gan": {"demo": (2000, 1500), "small": (5000, 1500), "paper": (30_000, 2000)},
        "ddpm": {"demo": (2000, 600), "small": (8000, 2000), "paper": (60_000, 6000)},
    }[s["model"]][s["preset"]]
    is_halved = s.get("head", 7) != 7 and s["preset"] != "paper"
    return {"steps1": steps1, "steps2": steps2 // 2 if is_halved else steps2}


def save_checkpoint(run: Path, state: Checkpoint) -> None:
    save_tensors(run / "checkpoint.pt", state)
    write_whole(run / "log.jsonl", "".join(json.dumps(row) + "\n" for row in state["log"]).encode())


def located(run: Path) -> Path:
    """assets/pretrained/gan and its like are found from any folder."""
    is_shipped = run.parts[:-1] == ("assets", "pretrained") and not run.exists()
    return Path(__file__).resolve().parent.parent / run if is_shipped else run


def load_checkpoint(run: Path) -> Checkpoint:
    path, remedy = run / "checkpoint.pt", "Restore it, or train into a new --out."
    if not path.is_file():
        raise InputError(f"{run} holds no checkpoint.pt. Restore it, or name another folder.")
    state = load_tensors(path, remedy)
    if not isinstance(state, dict) or "format" not in state:
        raise InputError(f"{path} is damaged, or is another program's. {remedy}")
    return migrated(state, path)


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
    return migrated(results, path)
