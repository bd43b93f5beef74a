"""The records of formats 1 to 4, in today's terms. The files on disk stay as they are.

A stage I of any format fits today's backbones, and most runs of formats 3 and 4 fit today's code
whole. What they called ProReGen is ProReGen+ today. The others are marked `as_stored`, and
legacy/networks.py draws their samples.
"""

import re
from dataclasses import asdict
from typing import Any

import baselines
from beyond import continuous, edit, plus, published
from legacy.folders import read_folder as read_folder
from legacy.networks import UNRECORDED, has_old_heads
from legacy.networks import network as network
from support.flags import Values
from support.runs import Record, stage_one
from support.settings import choice_of, marked

import torch

# What a run had before these settings came, whatever its preset has today.
SINCE_FORMAT_5 = {"mirror": False, "keep_labels": False}
RENAMED = {  # the parts of the three scripts' heads: their names in format 3, and today
    "A": "old_film",
    "B": "new_film",
    "U": "image_film",
    "ink": "zigzag",
    "near": "local",
    "far": "context",
    "last": "to_pixels",
    "grain": "noise_scales",
    "scale": "gamma_film",
    "trust": "frozen_weight",
    "of_shapes": "image_score",
    "of_patches": "patch_score",
    "shades": "patch_layer",
    "steer": "block_film",
}


def preset_for(s: Values) -> Any:
    """Today's settings for a stored run's script, preset and dataset."""
    if s["model"] == "continuous":
        return continuous.preset(s["method"], s["preset"], s["dataset"])
    if s["method"] != "proregen":
        module = {"published": published, "plus": plus}.get(s["method"], baselines)
        return module.script(s["method"], s["model"]).preset(s["preset"], s["dataset"])
    return (baselines.FAMILIES | {"edit": edit})[s["model"]].preset(s["preset"], s["dataset"])


def in_todays_terms(record: Record) -> Values:
    """Its settings."""
    was = SINCE_FORMAT_5 | record["settings"]
    if record["format"] < 4:
        was = UNRECORDED | was
    if record["format"] >= 3 and was["method"] == "proregen" and was["model"] in plus.FAMILIES:
        was = was | {"method": "plus"}
    was = was | asdict(choice_of(was))
    return {key: was.get(key, value) for key, value in asdict(preset_for(was)).items()}


def is_outdated(record: Record) -> bool:
    """Whether today's code would train anything else, given this record's settings."""
    if record["format"] >= 3:
        return has_old_heads(record)
    s = record["settings"]
    is_plain_gan = s["method"] != "proregen" and s["model"] == "gan" and not s.get("relativistic")
    return not is_plain_gan and s["method"] != "chvae"


def variant_of(s: Values) -> list[str]:
    """What set a run apart then, and has no setting today."""
    return ["plus"] * (s.get("variant") == "plus") + ["single stage"] * s.get("single_stage", False)


def renamed(weights: Values) -> Values:
    def new_name(name: str) -> str:
        stage, head, *parts = name.split(".")
        return ".".join([stage, head, *(RENAMED.get(part, part) for part in parts)])

    return {new_name(name) if name.startswith("res.") else name: w for name, w in weights.items()}


def with_gates(weights: Values, s: Values) -> Values:
    """Before format 3, a U-Net had no gate on its skip. That is the same as one that stays shut."""
    gates = {}
    for name in weights:
        if name.endswith("net.position"):  # there is one in each U-Net
            gate = name.replace("position", "gate.0")
            gates[f"{gate}.weight"] = torch.zeros(s["fold"] ** 2, s["width"], 1, 1)
            gates[f"{gate}.bias"] = torch.zeros(s["fold"] ** 2)
    return gates | weights


def script_of(s: Values) -> str:
    """The script that such a run belongs to. Since format 5, a run records it."""
    if s["model"] in ("edit", "continuous"):
        return f"beyond.{s['model']}"
    if s["method"] == "proregen":
        return s["model"]
    return f"beyond.{s['method']}" if s["method"] in ("plus", "published") else "baselines"


def upgraded(state: Record) -> Record:
    s = in_todays_terms(state)
    weights = with_gates(state["weights"], s)
    if state["format"] == 3 and s["method"] == "plus":
        weights = renamed(weights)
    today = state | {"settings": s, "weights": weights, "script": script_of(s)}
    if state["format"] >= 3 and not is_outdated(state):
        return today
    return today | {"as_stored": {key: state[key] for key in ("format", "settings")}}


def resumed(state: Record, given: Values) -> Record:
    """An unfinished run goes on under today's code. ProReGen's begins its stage II again."""
    was, s = state["as_stored"], state["settings"]
    state = {key: value for key, value in state.items() if key != "as_stored"}
    if not has_old_heads(was):
        return state
    usual = preset_for(s)
    s = s | {key: given.get(key, getattr(usual, key)) for key in marked(usual, "stage II")}
    step = min(state["step"], s["steps1"])
    state |= {"settings": s, "weights": stage_one(state), "only_stage1": True, "step": step}
    state["log"] = [row for row in state["log"] if row["step"] <= step]
    return state | ({"optimisers": []} if was["settings"].get("single_stage") else {})


def successor(usual: Any, stored: Values) -> Any:
    """Before format 5 the scripts held ProReGen+, so they hand a run of that on to it."""
    is_moved = (usual.method, stored["method"], stored["model"]) == (
        "proregen",
        "plus",
        usual.model,
    )
    return plus.script("plus", usual.model) if is_moved else None


def is_same_source(stored: str, found: str) -> bool:
    """Before format 5, nothing said which image files CIFAR-10 was read from."""
    return stored == "CIFAR-10 as image files" and found.startswith(stored)


def with_findings(record: Record) -> Record | None:
    """A downstream.json whose verdicts are only text. Before format 3 it had none."""
    if "verdict" not in record and "accuracy" in record:
        return None
    for tried in filter(None, (record, record.get("probe"))):
        # Before format 4, a loss beyond its margin was called "does not help".
        loss = re.match(r"does not help: -([\d.]+) ± ([\d.]+)", tried["verdict"])
        is_harm = loss and float(loss[1]) > float(loss[2])
        tried["finding"] = "hurts" if is_harm else re.split("[:,]", tried["verdict"])[0]
    return record
