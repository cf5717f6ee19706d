import pytest
from hypothesis import example, given, reject, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.recipe.matching import Address, AddressIndex, Match

LAYER = Address(
    names=("model.layers.1.mlp.down_proj", "layers.1.feed_forward.w2"),
    classes=frozenset({"Linear", "Module"}),
    ancestor_classes=frozenset({"LlamaDecoderLayer", "LlamaMLP"}),
)
PATTERNS = {
    Match.NAME: ["model.layers.1.mlp.down_proj", "model.layers.1.mlp.down_proj.weight", "layers.1.feed_forward.w2"],
    Match.REGEX: ["re:.*down_proj", "re:.*down_proj$", "re:.*down_proj.weight", "re:.*w2$", "re:model.layers.1"],
    Match.ANCESTOR: ["model.layers.1", "LlamaMLP", r"re:model.layers.\d+$", r"re:model.layers.(?!0$)\d+$"],
    Match.CLASS: ["Linear", "__ALL__", "__ALL_PRUNABLE__"],
    Match.NONE: ["down_proj", "re:down_proj", "model.layers.10", "model.lay", "linear", "re:.*down_proj.bias"],
}


@pytest.mark.parametrize(("pattern", "match"), [(each, match) for match in PATTERNS for each in PATTERNS[match]])
def test_how_closely_a_pattern_names_a_layer(pattern, match):
    assert LAYER.match(pattern) == match


@pytest.mark.parametrize("pattern", ["re:(?!.*down_proj)", "re:^(?!.*mlp).*$", "re:.*(?<!down_proj)$"])
def test_what_a_regex_excludes_does_not_come_back_through_its_block_or_its_weight(pattern):
    assert Address(("model.layers.1.mlp.down_proj",), frozenset()).match(pattern) == Match.NONE
    assert Address(("model.layers.1.self_attn.q_proj",), frozenset()).match(pattern) == Match.REGEX


def test_the_closest_pattern_wins():
    assert LAYER.best_match(["Linear", "re:.*down_proj", "LlamaMLP"]) == Match.REGEX
    assert LAYER.best_match([]) == Match.NONE


def test_the_index_finds_what_each_address_finds():
    index = AddressIndex([LAYER])
    for match, patterns in PATTERNS.items():
        assert [index.matches(pattern).get(LAYER, Match.NONE) for pattern in patterns] == [match] * len(patterns)


PIECES = [*"x1.*?+|$", ".*", "mlp", r"\.", "(x|mlp)", "(?!x)", "[x.]", "{0}", "(?i)", "MLP", r"\x6d", "weight"]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join))
@example("mlpx?")
@example("mlpx*")
@example("mlpx{0}")
@example("x|model")
@example("(x)?(y|z)*(?:x|m(y)?lp|)(?!x)")
@example("(x|y)?mlp")
@example("([)]x|(y|z)|mlp)")
@example("(?i)MLP")
@example(r"\x6dlp")
def test_no_regex_loses_a_layer_to_the_search_for_its_plain_text(expression):
    pattern = f"re:.*{expression}"
    try:
        wb.GPTQModifier(targets=pattern)
    except wb.WorkbenchError:
        reject()
    assert AddressIndex([LAYER]).matches(pattern).get(LAYER, Match.NONE) == LAYER.match(pattern)
