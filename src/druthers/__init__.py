"""Turn an LLM application's scored run logs into a better model, and say whether it is better.

Each command is a function of the same name here. They load on first use, so that importing the
package costs nothing and only the commands that need torch import it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from druthers.errors import InputError

if TYPE_CHECKING:
    from druthers.recipes.audit import audit
    from druthers.recipes.build import build
    from druthers.recipes.compare import compare
    from druthers.recipes.demo import demo
    from druthers.recipes.evaluate import evaluate
    from druthers.recipes.export import export
    from druthers.recipes.inspect import inspect
    from druthers.recipes.judge import judge
    from druthers.recipes.label import label
    from druthers.recipes.logprobs import logprobs
    from druthers.recipes.push import push
    from druthers.recipes.run import run
    from druthers.recipes.sample import sample
    from druthers.recipes.train import train

__all__ = [
    "InputError",
    "audit",
    "build",
    "compare",
    "demo",
    "evaluate",
    "export",
    "inspect",
    "judge",
    "label",
    "logprobs",
    "push",
    "run",
    "sample",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'druthers' has no attribute {name!r}")
    return getattr(import_module(f"druthers.recipes.{name}"), name)
