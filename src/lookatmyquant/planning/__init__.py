"""Profiles, budgets, the solver and plans. Nothing here imports torch or numba, so planning starts at once."""

from ..effort import Effort
from .allocate import check_feasible, kept_choices, make_plan, replan
from .budget import Budget
from .calibration import Calibration
from .layout import Layout, Tensor, fitting_types
from .menus import GGUF_MENU
from .pins import Pin, parse_pins
from .plan import Plan, load_plan
from .profile import Option, Profile, load_profile
from .recipes.stock import RECIPES, stock_bytes, stock_types
from .rewrite import Rewrite
from .values import Array, BaseId, ModelId

__all__ = [
    "GGUF_MENU",
    "RECIPES",
    "Array",
    "BaseId",
    "Budget",
    "Calibration",
    "Effort",
    "Layout",
    "ModelId",
    "Option",
    "Pin",
    "Plan",
    "Profile",
    "Rewrite",
    "Tensor",
    "check_feasible",
    "fitting_types",
    "kept_choices",
    "load_plan",
    "load_profile",
    "make_plan",
    "parse_pins",
    "replan",
    "stock_bytes",
    "stock_types",
]
