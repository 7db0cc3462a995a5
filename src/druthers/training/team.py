"""Data-parallel training: each process takes some of a step's groups, and their gradients are summed."""

from collections.abc import Sequence

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

from druthers import ranks
from druthers.models.packing import row_length
from druthers.training.batches import Step, distinct_sequences


def join() -> None:
    """Before any weights load, since it also picks this process's GPU."""
    if ranks.processes() > 1:
        PartialState(cpu=not torch.cuda.is_available())


def shares(step: Step, processes: int) -> list[Step]:
    """The longest group first, each to the process with the fewest tokens so far."""
    tokens, loads = [row_length(distinct_sequences(group)) for group in step], [0] * processes
    owners = [0] * len(step)
    for index in sorted(range(len(step)), key=lambda index: -tokens[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += tokens[index]
    return [
        [group for group, owner in zip(step, owners, strict=True) if owner == n] for n in range(processes)
    ]


def own_share(step: Step) -> Step:
    return step if ranks.processes() == 1 else shares(step, ranks.processes())[ranks.rank()]


def summed(figures: dict[str, float], parameters: Sequence[torch.Tensor]) -> dict[str, float]:
    """Every process ends with the sum of all their figures, and of their gradients of `parameters`."""
    if ranks.processes() == 1:
        return figures
    if parameters:
        own = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
        total = reduce(torch.cat([each.flatten() for each in own]), "sum")
        for parameter, gradient in zip(parameters, total.split([each.numel() for each in own]), strict=True):
            parameter.grad = gradient.view_as(parameter)
    totals: dict[str, float] = {}
    for theirs in gather_object([figures]):
        totals |= {name: totals.get(name, 0) + value for name, value in theirs.items()}
    return totals
