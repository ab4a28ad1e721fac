"""Surface-defect inspection as Ray batch jobs. Each command is a function of this package."""

from importlib import import_module
from typing import TYPE_CHECKING

from defectray.core.errors import InputError, UnreadableError
from defectray.core.version import VERSION

if TYPE_CHECKING:
    from defectray.commands.audit import audit
    from defectray.commands.balance import balance
    from defectray.commands.calibrate import calibrate
    from defectray.commands.compare import compare
    from defectray.commands.demo import demo
    from defectray.commands.evaluate import evaluate
    from defectray.commands.export import export
    from defectray.commands.info import info
    from defectray.commands.report import report
    from defectray.commands.results import results
    from defectray.commands.run import run
    from defectray.commands.score import score
    from defectray.commands.select import select
    from defectray.commands.train import train
    from defectray.commands.weights import weights
    from defectray.inference.predictor import load

__version__ = VERSION
__all__ = [
    "InputError",
    "UnreadableError",
    "audit",
    "balance",
    "calibrate",
    "compare",
    "demo",
    "evaluate",
    "export",
    "info",
    "load",
    "report",
    "results",
    "run",
    "score",
    "select",
    "train",
    "weights",
]


def __getattr__(name: str) -> object:
    """Import a public function on first use, so that `import defectray` is fast in the driver and in every worker."""
    if name not in __all__:
        raise AttributeError(f"module 'defectray' has no attribute '{name}'")
    module_name = "defectray.inference.predictor" if name == "load" else f"defectray.commands.{name}"
    return getattr(import_module(module_name), name)
