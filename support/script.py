"""A script as a command: it finds a run's folder, and trains, resumes, scores or samples it."""

import os
import platform
import shutil
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from support import code_hash, commands, devices, files, flags, runs
from support.commands import Command
from support.errors import PACKAGE, InputError, as_typed
from support.notebook import Notebook
from support.settings import Options, short_name
from support.task import Task

import torch
from torch import nn


def provenance(device: torch.device, command: str) -> runs.Record:
    versions = {name: version(name) for name in ("torch", "torchvision")}
    versions = {"python": platform.python_version()} | versions
    return {"command": command, "versions": versions, "hardware": devices.hardware(device)}


@dataclass(frozen=True)
class Script:
    """A script's presets, its model and its training. It is handed the set and the judge."""

    preset: commands.Preset
    make: Callable[[Any, Any], nn.Module]  # of a layout and the settings
    train: Callable[..., None]  # of the model, the images, the settings and a Run
    task: Task
    unused: Collection[str] = ()  # settings that would change nothing
    has_stage_two: bool = True
    options: type = Options

    def __post_init__(self) -> None:
        """It takes its name and its --help from the module that makes it."""
        vars(self)["__home__"] = sys._getframe(2).f_globals

    @property
    def name(self) -> str:
        """Such as gan or beyond.plus. A copy of a script goes by its own."""
        home = vars(self)["__home__"]
        if spec := home.get("__spec__"):
            return spec.name.removeprefix(PACKAGE)
        return Path(home.get("__file__", "notebook")).stem

    def code(self) -> str:
        return code_hash.of(self.preset, self.make, self.train, self.task.load, but=("metrics",))

    def main(self, argv: list[str] | None = None) -> Path:
        about = vars(self)["__home__"].get("__doc__") or ""
        parser = flags.parser_for(about, self.options, type(self.preset("small", "cmnist")))
        words = sys.argv[1:] if argv is None else argv
        if successor := self.successor(vars(parser.parse_known_args(words)[0])):
            return successor.main(words)  # it has flags that this script lacks
        return self.execute(vars(parser.parse_args(words)), words)

    def successor(self, values: flags.Values) -> "Script | None":
        """The script that has taken over a run which this one made in an earlier release."""
        named = values.get("sample") or values.get("out")
        if not named or not runs.has_run(run := runs.located(Path(named).expanduser())):
            return None
        usual, stored = self.preset("small", "cmnist"), runs.load_checkpoint(run)["settings"]
        return None if stored["method"] == usual.method else runs.older().successor(usual, stored)

    def read(self, values: flags.Values) -> Command:
        usual = self.preset("small", "cmnist")
        options, given = flags.checked(values, self.options, type(usual))
        unused = {*self.unused, *(() if usual.method == "reweight" else ["evenness"])}
        if idle := sorted(unused & given.keys()):
            raise InputError(f"{', '.join(idle)} would change nothing in {usual.method}.")
        maker = {"script": self.name, "code": self.code()}
        return commands.read(self.preset, given, self.options(**options), maker, self.has_stage_two)

    def model(self, layout: Any, s: Any, state: runs.Record, device: torch.device) -> Any:
        """With the stored weights, all of which must fit and none of which may be missing."""
        devices.seed(s.seed, device)
        if "as_stored" in state:  # in an earlier format
            model, state = runs.older().network(state, self.make)
        else:
            model = self.make(layout, s)
        devices.place(model, device)
        runs.load_weights(model, state)
        return model

    def execute(self, values: flags.Values, words: list[str]) -> Path:
        """Train, resume or sample. `words` are the flags as they were typed, for the record."""
        if successor := self.successor(values):
            return successor.execute(values, words)
        command = self.read(values)
        s, options, folder = command.settings, command.options, command.folder
        if options.where:
            print(folder)
            return folder
        devices.require_usual_modes()
        device = devices.device_named(options.device)
        if options.compile and device.type == "mps":
            raise InputError("--compile is for CUDA and the CPU. Leave it out on MPS.")
        if options.sample:
            layout = self.task.Layout(**command.start["layout"])
            self.task.write_samples(
                command, self.model(layout, s, command.start, device).eval(), device
            )
            return folder

        source = folder if runs.has_run(folder) else options.stage1
        dataset = self.task.dataset(s, options.data_dir, source)
        state = runs.new_state(asdict(dataset.layout), s, command.start)
        if not runs.is_same_set(self.task.Layout(**state["layout"]), dataset.layout):
            raise InputError(f"the images or labels have changed since {source}. Restore them.")
        if command.longer:
            with files.locked(folder / "lock", wait=False):
                self.complete(command, command.longer, dataset, state, device, words)
                self.replace_with_longer(folder, command.longer)
        else:
            self.complete(command, folder, dataset, state, device, words)
        print(f"{folder} is finished\n{self.task.summary(folder)}")
        return folder

    def complete(
        self,
        command: Command,
        folder: Path,
        dataset: Any,
        state: runs.Record,
        device: torch.device,
        words: list[str],
    ) -> None:
        """Train what is left, and score it. results.json comes last, and marks it as finished."""
        s, options, task, scoring = command.settings, command.options, self.task, self.task.code()
        if runs.has_run(folder) and runs.is_trained(state) and runs.is_scored(folder, scoring):
            return
        model = self.model(dataset.layout, s, state, device)
        picture = partial(task.picture, model, dataset, s.seed, device)
        capture = device.type == "cuda" and options.compile is not False
        run = Notebook(model, s, folder, state, picture, capture)
        judge = task.judge(dataset, s, options.data_dir, device)  # if it fails, nothing is trained
        if options.compile and device.type == "cpu":
            devices.compile_networks(model)
        with run.own_folder(task.FILES), devices.at_full_speed(device):
            task.note_images(dataset, folder)
            print(f"Training {folder} on {device} from step {state['step']}", flush=True)
            if "as_stored" not in state:  # such a run is trained, and lacks only its scores
                with run.stopping_between_steps():
                    self.train(model, dataset.train, s, run)
            run.claim()
            usual = self.preset(s.preset, s.dataset)
            record: runs.Record = {"settings": asdict(s), "script": self.name, "set": short_name(s)}
            record["changes"] = commands.changes(s, usual)
            record |= provenance(device, as_typed(self.name, *words))
            record |= {key: run.state.get(key) for key in ("code", "stage1_code")}
            record |= {"scoring_code": scoring, "seconds": round(run.state["seconds"], 1)}
            record |= run.state.get("as_stored", {})  # an older run's scores are its own format's
            with devices.evaluating(model):
                record |= task.score(run, dataset, judge, record)
            run.save_grid()
            runs.keep_earlier_results(folder)
            runs.save_results(folder / "results.json", record)
            run.drop(".drawn-*")

    def replace_with_longer(self, folder: Path, longer: Path) -> None:
        """Only now that the longer run is whole. Cut short, this leaves a run that lacks scores."""
        if (was := runs.load_checkpoint(folder)["format"]) < runs.FORMAT:
            shutil.copy(folder / "checkpoint.pt", folder / f"checkpoint-format{was}.pt")
        for name in self.task.FILES:
            (folder / name).unlink(missing_ok=True)
        for path in sorted(longer.glob("[!.]*"), key=lambda path: path.name == "results.json"):
            if path.name != "lock":
                os.replace(path, folder / path.name)
        shutil.rmtree(longer)
