"""Matrix products with frozen weights, which are most of the work of training and sampling.

For float32 on a CPU, torch calls MKL, which leaves AVX-512 unused on AMD processors. oneDNN ships
with torch too, and uses it. It reads the weights where they lie, transposed or not, so the faster
product costs no second copy of the model.
"""

import torch
from torch import Tensor, nn

ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if ONEDNN and x.is_cpu and x.dtype == torch.float32:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return result
    return nn.functional.linear(x, weight, bias)


def laid_out_for_products(weight: Tensor) -> Tensor:
    """The same matrix, stored by columns where that saves oneDNN rearranging it on every call.

    It takes over `weight`'s memory, which the loader's threads allocated and no other could reuse.
    """
    if not (ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.is_contiguous()):
        return weight
    return weight.view(weight.T.shape).copy_(weight.T.clone(memory_format=torch.contiguous_format)).T
