"""Names that earlier releases had in the six top-level modules, and where they are now.

Programs written against a release keep working. Nothing in the method needs this package.
"""

from typing import Any


def at(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


STAGES, RUNS = "beyond.released.stages", "beyond.released.runs"
OF_EVERY_SCRIPT = {
    **at("records.formats", "Checkpoint FORMAT save_checkpoint load_checkpoint"),
    **at("data", "InputError"),
    **at(RUNS, "train experiment load_matching load_stage1 compile_networks"),
}
MOVED = {
    "data": {
        **at(RUNS, "chosen from_arguments for_training requested"),
        **at("imagesets.base", "fixed_rng rank_within"),
    },
    "metrics": {
        **at("imagesets.base", "Dataset Labels Layout Split rank_within"),
        **at("imagesets.files", "cached"),
        **at("scoring.oracle", "DIGIT_SIZE ORACLE_VERSION Oracle"),
        **at("scoring.oracle", "oracle_steps train_oracle load_oracle"),
        **at("scoring.inception", "INCEPTION_URL INCEPTION_SHA256"),
        **at("scoring.inception", "load_inception inception_features"),
        **at("scoring.judge", "Classifier FEATURES MAX_COMPARED accuracy"),
        **at("scoring.tables", "WEAK describe_oracle"),
        **at("scoring.samples", "Sampler"),
        **at(RUNS, "draw_grid"),
    },
    "vae": OF_EVERY_SCRIPT | {"Stage": f"{STAGES}:VAEStage"},
    "gan": {
        **OF_EVERY_SCRIPT,
        **at("beyond.ablations", "misread SingleStage"),
        **at("beyond.plus", "Critic"),
        **at(STAGES, "HEAD_ABLATIONS PlusStage build"),
        "Stage": f"{STAGES}:GANStage",
        "Plus": f"{STAGES}:PlusGAN",
        "ScaledHead": "beyond.plus:ShiftingHead",
    },
    "ddpm": {
        **OF_EVERY_SCRIPT,
        **at("beyond.plus", "ScaledHead Heads round_trip_loss"),
        **at("records.command", "SAMPLING"),
        **at("records.flags", "parse_guidance"),
        **at(STAGES, "build"),
        "Stage": f"{STAGES}:DMStage",
        "Plus": f"{STAGES}:PlusDM",
    },
    "baselines": at(RUNS, "adapted choose_family") | {"Stage": f"{STAGES}:BaselineStage"},
}
for script in "vae", "gan", "ddpm":  # these knew which script they were in
    for name in "sample", "add_arguments", "settings_from", "default_folder":
        MOVED[script][name] = f"{RUNS}:{script}_script.{name}"


def find(place: str) -> Any:
    module, _, path = place.partition(":")
    found = __import__(module, fromlist=["_"])  # a statement's import, which tools/api.py redirects
    for name in path.split("."):
        found = getattr(found, name)
    return found


def forward(module: str, names: dict[str, Any]) -> None:
    """Give a module, whose globals are `names`, what has moved out of it. Nothing loads unasked."""

    def missing(name: str) -> Any:
        if name == "__all__":
            return [name for name in [*names, *MOVED[module]] if not name.startswith("_")]
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return find(MOVED[module][name])

    def stages(self: Any, train: Any) -> list[Any]:
        return find(f"{STAGES}:stages")(self, train)

    names["__getattr__"] = missing
    if module == "gan":
        names["ProReGen"].generate = lambda self, x: self.attempt(x)[0]
    for name in {"ProReGen", "Naive", "CausalHVAE"} & names.keys():
        names[name].stages = stages
