"""What run_all.sh does with the grid: list it, say what has no row, and check and run it."""

import argparse
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path

import data
import metrics
from support.errors import InputError
from support.settings import Choice, default_data_dir
from support.show import Scores
from tools import claims, grid, plots
from tools.grid import Job
from tools.rows import ROWS, STRENGTHS, Pooled, pool, read

LOGS = Path("runs/logs")

# ------------------------------------------------------------------------------------------------
# Which jobs


def chosen(name: str, default: str, allowed: str) -> list[str]:
    """The words of an environment variable."""
    words = re.split(r"[\s,]+", (os.environ.get(name) or default).strip())
    for word in words:
        if not re.fullmatch(allowed, word):
            raise InputError(f'{name} has {word!r}. Use values as in {name}="{default}".')
    return words


def chosen_jobs() -> list[Job]:
    datasets = chosen("DATASET", " ".join(grid.DATASETS), "|".join(grid.DATASETS))
    families = chosen("FAMILY", " ".join(grid.FAMILIES), "|".join(grid.FAMILIES))
    seeds = sorted(set(map(int, chosen("SEEDS", "0 1 2", r"\d{1,9}"))))
    preset = chosen("PRESET", "small", "demo|small|paper")[0]
    if not (jobs := grid.jobs(preset, seeds, datasets, families)):
        raise InputError(f"the grid has no {families[0]} run on {datasets[0]}. Widen FAMILY.")
    if "celeba" in datasets and not (faces := default_data_dir() / "celeba").is_dir():
        print(f"Skipped CelebA: {faces} is missing. See docs/datasets.md.", file=sys.stderr)
        return [job for job in jobs if job.dataset != "celeba"]
    return jobs


def in_waves(jobs: list[Job], wave: int | None) -> list[str]:
    """Commands for a shell. The second wave needs the first, and a scoring follows its own run."""
    python = os.path.relpath(sys.executable) if os.getcwd() in sys.executable else sys.executable
    lines: dict[Job, list[str]] = {}
    for job in jobs:
        is_chained = job.needs is not None and job.needs.needs and job.needs in lines
        line = lines.setdefault(job.needs if job.needs and is_chained else job, [])
        line.append(shlex.quote(python) + job.command().removeprefix("python"))
    return [" && ".join(line) for job, line in lines.items() if wave in (None, 1 + bool(job.needs))]


# ------------------------------------------------------------------------------------------------
# The jobs that have no row in docs/results.jsonl

NEEDS = (
    "seeds of both sides of a claim, and of the README's table",
    "seed 0 of the paper's other runs",
    "seed 0 of the figure against the number of minority images",
    "the rest of the grid",
)
TRIED = {"rejudge": "second_oracle", "downstream": "downstream"}  # a tool, and its key in a row


def has_row(job: Job, rows: list[Scores]) -> bool:
    """`rows` are those of the job's own run."""
    if job.name in TRIED:
        return any(TRIED[job.name] in row for row in rows)
    on_inception = job.name == "metrics" or job.settings.features == "inception"
    return any((row["features"] == "inception") == on_inception for row in rows)


@cache
def the_papers(preset: str) -> set[Job]:
    return set(grid.jobs_of(grid.THE_PAPERS, preset, [0]))


def need_of(job: Job) -> int:
    """An index into NEEDS."""
    e = job.experiment
    is_plain = job.kind in (*grid.USUAL, grid.SOFTER) and job.family != "edit"
    is_by_count = is_plain and e.dataset == "cmnist" and e.corr in STRENGTHS
    if job.name not in TRIED and (
        is_by_count and e.corr == "0.99" or e in claims.experiments(e.preset)
    ):
        return 0
    return 1 if job in the_papers(job.preset) else 2 if job.seed == 0 and is_by_count else 3


def missing(jobs: list[Job], pooled: Pooled) -> dict[Job, int]:
    """By their need, each after the runs that it starts from. So is a run that a panel B lacks."""
    lacking = {}
    for job in jobs:
        e = job.experiment
        rows = [row for row in pooled.get(e, []) if row["settings"]["seed"] == job.seed]
        lacks_panel = job.seed == 0 and not job.scores_only and plots.is_shown(e)
        if not has_row(job, rows) or lacks_panel and not plots.strip_of(e):
            lacking[job] = need_of(job)
    ordered: dict[Job, int] = {}
    for job in sorted(lacking, key=lacking.__getitem__):
        for earlier in filter(None, (job.needs and job.needs.needs, job.needs, job)):
            ordered.setdefault(earlier, lacking[job])
    return ordered


# ------------------------------------------------------------------------------------------------
# Running them


class Runner:
    """Each job is a process, which a thread of a pool waits for."""

    def __init__(self, more: tuple[str, ...] = ()) -> None:
        self.more, self.lock, self.is_stopped = more, threading.Lock(), False
        self.processes: list[subprocess.Popen] = []
        self.done: set[Job] = set()

    def log_of(self, job: Job) -> Path:
        return LOGS / f"{job.folder.name}{f'-{job.name}' * job.scores_only}.log"

    def succeeds(self, job: Job, at_once: int) -> bool:
        # Left alone, every job would start a thread on every core.
        env = ({"OMP_NUM_THREADS": "1"} if at_once > 1 else {}) | dict(os.environ)
        words = [sys.executable, *shlex.split(job.command(self.more))[1:]]
        with self.lock, open(self.log_of(job), "ab") as log:
            if self.is_stopped:
                return False
            # In a session of its own, it hears of a Ctrl-C only once, from `stop`.
            process = subprocess.Popen(
                words, stdout=log, stderr=log, env=env, start_new_session=True
            )
            self.processes.append(process)
        return process.wait() == 0

    def stop(self) -> None:
        with self.lock:
            self.is_stopped = True
            for process in self.processes:
                process.terminate()  # it saves at the end of its step

    def run(self, jobs: list[Job], at_once: int) -> list[Job]:
        """A job starts when what it needs has finished. It returns those that are not done."""
        LOGS.mkdir(parents=True, exist_ok=True)
        waiting, began, ended = list(jobs), time.monotonic(), 0
        running: dict[Future, Job] = {}
        with ThreadPoolExecutor(at_once) as pool:
            try:
                while True:
                    ready = [job for job in waiting if not job.needs or job.needs in self.done]
                    for job in ready[: at_once - len(running)]:
                        waiting.remove(job)
                        running[pool.submit(self.succeeds, job, at_once)] = job
                    if not running:
                        return [job for job in jobs if job not in self.done]
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        job, ended = running.pop(future), ended + 1
                        self.done |= {job} if future.result() else set()
                        minutes = (time.monotonic() - began) / 60 * (len(jobs) / ended - 1)
                        how = "done" if future.result() else "FAILED"
                        left = f"{ended} of {len(jobs)}, about {minutes:.0f} min left"
                        print(f"[{left}] {how}: {self.log_of(job)}", flush=True)
            except BaseException:
                self.stop()
                raise


def tool(name: str, *words: str, quietly: bool = False) -> subprocess.CompletedProcess:
    """In a process of its own, so that this one never holds the card."""
    command = [sys.executable, "-m", f"tools.{name}", *words]
    return subprocess.run(command, capture_output=quietly, text=True)


def check(jobs: list[Job]) -> tuple[str, ...]:
    """It fetches the data too, and returns any flag that every run then needs."""
    preset = jobs[0].preset
    for dataset in dict.fromkeys(job.dataset for job in jobs):
        size = next(job.flags.get("size") for job in jobs if job.dataset == dataset)
        data.load(Choice(dataset=dataset, size=size, preset=preset))  # type: ignore[arg-type]
    more: tuple[str, ...] = ()
    if tool("check", "--capture", quietly=True).returncode:  # a failed one can spoil its process
        more = ("--no-compile",)
        print("The grid takes eager steps. For the reason, run: python -m tools.check --capture")
    else:
        print("Captured steps match eager ones.")
    if tool("check", *more).returncode:
        raise InputError("this machine is not ready for the grid. The check's last line says why.")
    return more


def run_grid(jobs: list[Job]) -> None:
    at_once = int(chosen("JOBS", "2", r"[1-9]\d{0,2}")[0]) if os.environ.get("JOBS") else 0
    finished = {job for job in jobs if job.is_finished()}
    failed: list[str] = []
    if todo := [job for job in jobs if job not in finished]:
        runner = Runner(check(todo))
        runner.done |= finished
        at_once = at_once or int(tool("check", "--find-jobs", quietly=True).stdout)
        print(f"{len(todo)} of {len(jobs)} jobs lie ahead, {at_once} at a time.", flush=True)
        left = runner.run(todo, at_once)
        if left:
            print("What failed is tried once more, alone.", flush=True)
            failed = [f"{job.command()}  # {runner.log_of(job)}" for job in runner.run(left, 1)]
    is_whole = not os.environ.get("DATASET") and not os.environ.get("FAMILY")
    if todo and is_whole and tool("bench", "--preset", jobs[0].preset).returncode:
        failed.append("python -m tools.bench")
    for name in "report", "claims":
        if (todo or name == "claims" or not Path("report").exists()) and tool(
            name, "runs"
        ).returncode:
            failed.append(f"python -m tools.{name} runs")
    print(f"Went through {len(jobs)} jobs. Commands that failed: {len(failed)}.", *failed, sep="\n")
    sys.exit(bool(failed))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bash run_all.sh", description=__doc__)
    parser.add_argument("command", choices=("all", "check", "list", "missing"))
    parser.add_argument("wave", nargs="?", type=int, choices=(1, 2), help="default: both")
    args = parser.parse_args(argv)
    if not (jobs := chosen_jobs()):
        return
    if args.command == "all":
        return run_grid(jobs)
    if args.command == "check":
        check(jobs)
        return
    if args.command == "missing":
        needs = missing(jobs, pool(read(ROWS)))
        for i, need in enumerate(NEEDS):
            print(f"{list(needs.values()).count(i):4} jobs for {need}", file=sys.stderr)
        jobs = list(needs)
    with suppress(BrokenPipeError):  # as under `head`
        print(*in_waves(jobs, args.wave), sep="\n", flush=True)


if __name__ == "__main__":
    metrics.exit_on_error(main)
