"""Every step that a recipe can have, by name, in the order in which the widget offers them."""

from workbench.recipe import modifiers, training

MODIFIERS: dict[str, type[modifiers.Modifier]] = {
    modifier.__name__: modifier
    for modifier in (
        modifiers.SpinQuantModifier,
        modifiers.SmoothQuantModifier,
        modifiers.LogarithmicEqualizationModifier,
        modifiers.AWQModifier,
        modifiers.SparseGPTModifier,
        modifiers.WandaPruningModifier,
        modifiers.MagnitudePruningModifier,
        modifiers.ConstantPruningModifier,
        modifiers.QuantizationModifier,
        modifiers.GPTQModifier,
        modifiers.AutoRoundModifier,
        training.LogitDistillationModifier,
        training.OutputDistillationModifier,
        training.FineTuningModifier,
    )
}
