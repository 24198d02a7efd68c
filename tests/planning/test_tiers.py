import pytest

from lookatmyquant import InputError
from lookatmyquant.planning import Budget, Tensor, check_feasible, make_plan, parse_pins, stock_bytes
from lookatmyquant.planning.recipes.tiers import TIERS, tier_bytes

NAMED = {"IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_XXS", "IQ3_M": "IQ3_S"}
SHARES = {"_S": 0.9, "_M": 0.7, "_L": 0.5}


@pytest.fixture(scope="module")
def layout(make_layout):
    layout = make_layout(layers=3, vocabulary=1024, groups=2)
    tiny = Tensor(name="blk.0.ssm_alpha.weight", sources=("model.layers.0.alpha.weight",), shape=(4, 256))
    return layout.model_copy(update={"tensors": (*layout.tensors, tiny)})


@pytest.mark.parametrize("tier", TIERS)
def test_a_plan_is_what_its_name_says(tier, layout, make_profile):
    plan = make_plan(make_profile(layout), Budget.parse(tier=tier.lower()))
    named = NAMED.get(tier) or (tier[:4] if tier[2:4] == "_K" else tier)
    body = [piece for piece in layout.pieces if piece.name.startswith("blk.")]
    share = sum(p.weights for p in body if plan.pieces[p.name] == named) / sum(p.weights for p in body)
    assert share >= SHARES.get(tier[-2:], 0.5)
    assert tier.startswith("IQ") or not any(kind.startswith("IQ") for kind in plan.pieces.values())
    assert plan.pieces["blk.0.ssm_alpha.weight"] == "F32"
    assert plan.bytes <= plan.max_bytes == tier_bytes(layout, tier)


def test_a_budget_is_the_stock_file_or_halfway_to_the_next(layout):
    stock = {name: stock_bytes(layout, name) for name in ("Q4_K_M", "Q5_K_S", "Q6_K", "Q8_0")}
    assert tier_bytes(layout, "Q4_K_M") == stock["Q4_K_M"]
    assert tier_bytes(layout, "Q4_K_L") == (stock["Q4_K_M"] + stock["Q5_K_S"]) // 2
    assert tier_bytes(layout, "Q6_K_L") == (stock["Q6_K"] + stock["Q8_0"]) // 2


@pytest.mark.parametrize(
    ("shapes", "tier", "pins", "message"),
    [
        ({"width": 576, "hidden": 1536}, "Q4_K_M", [], "blocks of 256 divide the rows of only 22%"),
        ({"width": 64, "hidden": 64}, "Q8_0", [], "tiny tensors are F32, which leaves only 0%"),
        ({}, "Q4_K_M", ["*attn_q=IQ4_XS"], "does not allow"),
        ({}, "Q4_K_S", ["*ffn_up=Q3_K"], "with 90% of the layers' weights as Q4_K"),
    ],
)
def test_a_name_that_would_be_untrue_is_refused(shapes, tier, pins, message, make_layout):
    with pytest.raises(InputError, match=message):
        check_feasible(make_layout(**shapes), Budget.parse(tier=tier), parse_pins(pins))
