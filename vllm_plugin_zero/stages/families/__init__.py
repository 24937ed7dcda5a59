"""Stages for the models that add work of their own to a step.

Each module here holds one family's `FamilyStage`, and is found without being listed.
"""

from importlib import import_module
from pkgutil import iter_modules

from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.lineage import step_class
from vllm_plugin_zero.stages.core.parts import EngineParts


class FamilyStage(VllmStage):
    """Runs just before the forward pass. `serves` names the family's model state."""

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return step_class(type(engine.model_state)).__name__ in cls.serves


def family_stages() -> list[type[FamilyStage]]:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return FamilyStage.__subclasses__()
