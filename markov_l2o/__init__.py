"""Learn an optimization algorithm for your class of problems, and certify it.

Names are imported on first use, so that the command line can answer `--help` without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import algorithms, bounds, claims, constraints, guides, objectives, penalties, plot, problems, stop
    from .api.certify import certify
    from .api.learn import learn
    from .api.load import load
    from .api.model import model
    from .api.sample import sample
    from .api.solve import solve
    from .certificates.certificate import Certificate, Claim
    from .engine.kernel import SlowPathWarning
    from .inference.elbo import ELBO
    from .inference.posterior import Deploy
    from .interface.algorithm import Algorithm, Fixed, module_prior
    from .interface.examples import Examples
    from .interface.least_squares import least_squares
    from .interface.oracle import Oracle
    from .interface.problem import Problem
    from .interface.rows import Rows
    from .process import events, functionals
    from .process.events import event
    from .process.functionals import functional
    from .process.runs import Runs
    from .solution import Solution
    from .solver import Solver

_HOMES = {
    "": "algorithms bounds claims constraints guides objectives penalties plot problems stop",
    ".interface.algorithm": "Algorithm Fixed module_prior",
    ".interface.examples": "Examples",
    ".api.certify": "certify",
    ".api.learn": "learn",
    ".api.sample": "sample",
    ".api.solve": "solve",
    ".interface.least_squares": "least_squares",
    ".certificates.certificate": "Certificate Claim",
    ".engine.kernel": "SlowPathWarning",
    ".inference.posterior": "Deploy",
    ".interface.oracle": "Oracle",
    ".interface.problem": "Problem",
    ".process": "events functionals",
    ".process.events": "event",
    ".process.functionals": "functional",
    ".api.model": "model",
    ".inference.elbo": "ELBO",
    ".process.runs": "Runs",
    ".interface.rows": "Rows",
    ".solution": "Solution",
    ".solver": "Solver",
    ".api.load": "load",
}

__all__ = [
    "ELBO", "Algorithm", "Certificate", "Claim", "Deploy", "Examples", "Fixed", "Oracle", "Problem", "Rows", "Runs",
    "SlowPathWarning", "Solution", "Solver", "algorithms", "bounds", "certify", "claims", "constraints", "event",
    "events", "functional", "functionals", "guides", "learn", "least_squares", "load", "model", "module_prior",
    "objectives", "penalties", "plot", "problems", "sample", "solve", "stop",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            module = import_module(__name__ + home)
            return import_module(f"{module.__name__}.{name}") if hasattr(module, "__path__") else getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
