"""Profiles, budgets, the solver and plans. Nothing here imports torch or numba, so planning starts at once."""

from ..effort import Effort
from .calibration import Calibration
from .layout import GGUF_MENU, Layout, Tensor, fitting_types
from .plan import Plan, load_plan
from .profile import Option, Profile, load_profile
from .values import Array, ModelId

__all__ = [
    "GGUF_MENU",
    "Array",
    "Calibration",
    "Effort",
    "Layout",
    "ModelId",
    "Option",
    "Plan",
    "Profile",
    "Tensor",
    "fitting_types",
    "load_plan",
    "load_profile",
]
