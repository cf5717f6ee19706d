"""Holding a planned config against each reader: every layer must get the scheme in which it will be written."""

from collections.abc import Iterator
from typing import Any

from workbench.engine.planning.readers.resolution import Resolver
from workbench.engine.planning.readers.spelling import carried_matrices, routers
from workbench.engine.planning.steps import Steps, by_scheme
from workbench.engine.planning.survey import Survey


class Proof:
    """Each method yields what its reader would get wrong."""

    def __init__(self, steps: Steps, survey: Survey, quantization: dict[str, Any]) -> None:
        self._survey, self._resolver = survey, Resolver(quantization)
        numbered = enumerate(by_scheme(steps))
        self._groups = {plan.layer.name: f"group_{number}" for number, plans in numbered for plan in plans}
        self._labels = {self._groups[name]: x.quantization.label for name, x in steps.layers.items() if x.quantization}

    def transformers(self) -> Iterator[str]:
        """Under each Auto class. It matches neither Conv1D layers nor experts by their names."""
        for layer in self._survey.layers:
            kind = "Embedding" if "Embedding" in layer.address.classes else "Linear"
            if layer.reshaped:
                continue
            if layer.role == "expert":
                yield from self._misread(layer.name, layer.name, self._resolver.transformers_experts())
                continue
            for auto, naming in self._survey.namings.items():
                if name := naming.names.get(layer.name):
                    yield from self._misread(layer.name, f"{name} of {auto}", self._resolver.transformers(name, kind))
        for auto, naming in self._survey.namings.items():
            for name in naming.others:
                yield from self._misread("", f"{name} of {auto}", self._resolver.transformers(name, "Linear"))

    def server(self, runtime: str) -> Iterator[str]:
        """It renames prefixes in its modules and in the config alike, so the files' names stand for its own."""
        resolve, skeleton = getattr(self._resolver, runtime), self._survey.skeleton
        fused, shards = self._survey.fused_names, dict[str, list[str]]()
        served = []
        for layer in (layer for layer in self._survey.layers if not layer.stacked):
            parent = layer.key.rpartition(".")[0]
            if layer.role == "expert" and not parent.endswith(".0"):  # It asks for the first expert alone.
                continue
            names = [f"{parent}.{leaf}" for leaf in fused.get(layer.name, ()) if layer.role != "expert"]
            for name in names:
                shards.setdefault(name, []).append(layer.key)
            served += [(layer, name) for name in names or [layer.key]]
        for layer, name in served:
            is_linear = layer.role != "head" and "Embedding" not in layer.address.classes
            yield from self._misread(layer.name, name, resolve(name, shards.get(name, ()), is_linear))
        for name in (*routers(skeleton), *carried_matrices(skeleton)):
            yield from self._misread(name, name, resolve(name, (), True))

    def _misread(self, layer: str, name: str, found: str | None) -> Iterator[str]:
        if found != (wanted := self._groups.get(layer)):
            taken, written = (self._labels.get(group or "", group or "unquantized") for group in (found, wanted))
            yield f"{name}, which is {written} and would be taken for {taken}"
