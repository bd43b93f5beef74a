"""--compile on CUDA: a whole training step as one graph, in place of hundreds of kernel launches.

A step may read batches, tensors and floats, which are copied into the graph before each replay.
Its other arguments, such as the model, an optimiser or a bool, select a graph of their own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from data import Labels

Losses = dict[str, Tensor]

WARM_UP = 3  # eager steps, in which Adam makes its state and cuDNN chooses its kernels


class CudaGraph:
    """All that is CUDA's own. It warms up on the stream that it records on, as torch asks."""

    def __init__(self, device: torch.device) -> None:
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)

    def eagerly(self, work: Callable[[], Losses]) -> Losses:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = work()
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def record(self, work: Callable[[], Losses]) -> Losses:
        """Nothing is computed until replay, which fills these losses in."""
        with torch.cuda.graph(self.graph, stream=self.stream):
            return work()

    def replay(self) -> None:
        self.graph.replay()


def varies(argument: object) -> bool:
    return isinstance(argument, Labels | Tensor | float)


def slot_for(argument: Any, device: torch.device) -> Any:
    if isinstance(argument, Labels):
        return type(argument)(**{name: column.clone() for name, column in vars(argument).items()})
    if isinstance(argument, float):
        return torch.zeros((), device=device)
    return argument.clone() if isinstance(argument, Tensor) else argument


def fill(slot: Any, argument: Any) -> None:
    if isinstance(argument, Labels):
        for name, column in vars(argument).items():
            vars(slot)[name].copy_(column)
    elif isinstance(argument, float):
        slot.fill_(argument)
    elif isinstance(argument, Tensor):
        slot.copy_(argument)


class Recording:
    """A step with one set of fixed arguments."""

    def __init__(self, step: Callable[..., Losses], args: tuple, device: torch.device) -> None:
        self.step, self.graph, self.calls = step, CudaGraph(device), 0
        self.slots = [slot_for(argument, device) for argument in args]

    def work(self) -> Losses:
        return {name: loss.detach() for name, loss in self.step(*self.slots).items()}

    def __call__(self, args: tuple) -> Losses:
        for slot, argument in zip(self.slots, args, strict=True):
            fill(slot, argument)
        self.calls += 1
        if self.calls <= WARM_UP:
            self.losses = self.graph.eagerly(self.work)
        else:
            if self.calls == WARM_UP + 1:
                self.record()
            self.graph.replay()
        return {
            name: loss.clone() for name, loss in self.losses.items()
        }  # a replay overwrites them

    def record(self) -> None:
        # Fused Adam keeps its step on the device anyway. It only asks to be told, and warns if it
        # is told outside a capture.
        optimisers = [slot for slot in self.slots if isinstance(slot, Optimizer)]
        groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        for group in groups:
            group["capturable"] = True
        self.losses = self.graph.record(self.work)
        for group in groups:
            group["capturable"] = False


def captured(step: Callable[..., Losses], device: torch.device) -> Any:
    recordings: dict[tuple, Recording] = {}

    def replaying(*args: Any) -> Losses:
        key = tuple(id(argument) for argument in args if not varies(argument))
        if key not in recordings:
            recordings[key] = Recording(step, args, device)
        return recordings[key](args)

    return replaying
