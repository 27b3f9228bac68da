"""For testing layers: the contract as a layer, a clock that you move, and a model that you script."""

from middleware.testing.clock import FakeClock
from middleware.testing.lint import Lint, LintError
from middleware.testing.model import ScriptedModel

__all__ = ["FakeClock", "Lint", "LintError", "ScriptedModel"]
