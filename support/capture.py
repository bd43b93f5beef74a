"""A whole step as one CUDA graph, in place of hundreds of kernel launches.

A step may read tensors, dataclasses of them and floats, which are copied into the graph before
each replay. Any other argument, such as a bool, selects a graph of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from typing import Any

from support.errors import InputError

import torch
from torch import Tensor
from torch.optim import Optimizer

Tensors = dict[str, Tensor]

WARM_UP = 3  # eager steps, in which Adam makes its state and cuDNN chooses its kernels


class CudaGraph:
    """All that is CUDA's own. It warms up on the stream that it records on, as torch asks."""

    def __init__(self, device: torch.device) -> None:
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        self.device = device  # it need not be the current card

    def eagerly(self, work: Callable[[], Tensors]) -> Tensors:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            results = work()
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return results

    def record(self, work: Callable[[], Tensors]) -> Tensors:
        """Nothing is computed until replay, which fills these tensors in."""
        with torch.cuda.device(self.device), torch.cuda.graph(self.graph, stream=self.stream):
            return work()

    def replay(self) -> None:
        with torch.cuda.device(self.device):
            self.graph.replay()


def slot_for(argument: Any, device: torch.device) -> Any:
    if is_dataclass(argument):
        kind: Any = type(argument)
        return kind(**{name: column.clone() for name, column in vars(argument).items()})
    if isinstance(argument, float):
        return torch.zeros((), device=device)
    return argument.clone() if isinstance(argument, Tensor) else argument


def fill(slot: Any, argument: Any) -> None:
    if is_dataclass(argument):
        for name, column in vars(argument).items():
            vars(slot)[name].copy_(column)
    elif isinstance(argument, float):
        slot.fill_(argument)
    elif isinstance(argument, Tensor):
        slot.copy_(argument)


def what_is_fixed(argument: Any) -> object:
    """In a graph: a batch's length, or the value of anything that is not copied in."""
    if is_dataclass(argument) or isinstance(argument, Tensor):
        return len(argument)  # type: ignore[arg-type]
    return None if isinstance(argument, float) else argument


class Recording:
    def __init__(self, step: Callable[..., Tensors], args: tuple, device: torch.device) -> None:
        self.step, self.graph, self.calls = step, CudaGraph(device), 0
        self.slots = [slot_for(argument, device) for argument in args]

    def work(self) -> Tensors:
        return {name: result.detach() for name, result in self.step(*self.slots).items()}

    def __call__(self, args: tuple, optimisers: Sequence[Optimizer]) -> Tensors:
        for slot, argument in zip(self.slots, args, strict=True):
            fill(slot, argument)
        self.calls += 1
        if self.calls <= WARM_UP:
            self.results = self.graph.eagerly(self.work)
        else:
            if self.calls == WARM_UP + 1:
                self.record(optimisers)
            self.graph.replay()
        # A replay overwrites them.
        return {name: result.clone() for name, result in self.results.items()}

    def record(self, optimisers: Sequence[Optimizer]) -> None:
        # Fused Adam keeps its step on the device anyway. It only asks to be told, and warns if it
        # is told outside a capture.
        groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        for group in groups:
            group["capturable"] = True
        try:
            self.results = self.graph.record(self.work)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"a CUDA graph failed ({cause}). Add --no-compile.") from error
        for group in groups:
            group["capturable"] = False


def captured(
    step: Callable[..., Tensors], device: torch.device, optimisers: Sequence[Optimizer] = ()
) -> Any:
    recordings: dict[tuple, Recording] = {}

    def replaying(*args: Any) -> Tensors:
        key = tuple(map(what_is_fixed, args))
        if key not in recordings:
            recordings[key] = Recording(step, args, device)
        return recordings[key](args, optimisers)

    return replaying
