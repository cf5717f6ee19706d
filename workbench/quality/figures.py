"""The figures of a compressed model against its original, which differ by task, and their wording."""

from dataclasses import dataclass

from workbench.display import Summarised, Summary
from workbench.units import counted, format_perplexity

NEIGHBOURS = 10
_SAME_TOP = {"classification": "Same label", "tagging": "Same label"}


@dataclass(frozen=True, repr=False)
class Quality(Summarised):
    """A compressed model's outputs against the original's, on held-out rows. A figure that its task lacks is None."""

    kl: float | None
    """The mean KL divergence of its distribution from the original's, in nats: of the next token, or of the labels."""
    perplexity: float | None
    base_perplexity: float | None
    top1: float | None
    """The share of positions at which both models find the same token or label most likely."""
    tokens: int
    text: str
    """Where the rows came from."""
    task: str = "generation"
    rows: int = 0
    cosine: float | None = None
    """The mean cosine between the two models' embeddings of a row."""
    neighbour_overlap: float | None = None
    """The share of each row's ten nearest rows, by the original's embeddings, that are so by the other's too."""
    order_agreement: float | None = None
    """For a reranker, the share of all pairs of rows that both models score in the same order."""
    fingerprint: str = ""
    """That of the rows."""
    quantized_original: str | None = None
    """The format of an original that was quantized itself."""

    @property
    def damage(self) -> float:
        """The figure by which runs are ranked: the KL or, for embeddings, one minus the cosine."""
        return 1 - self.cosine if self.cosine is not None else self.kl or 0.0

    @property
    def headline(self) -> str:
        return f"KL {self.kl:.3g}" if self.cosine is None else f"cosine {self.cosine:.4f}"

    @property
    def reference(self) -> str:
        """What the figures are against."""
        return f"the quantized source ({self.quantized_original})" if self.quantized_original else "the original"

    @property
    def amount(self) -> str:
        is_by_row = self.task in ("embedding", "reranking", "classification")
        return counted(self.rows, "row") if is_by_row else f"{self.tokens:,} tokens"

    def figures(self) -> list[tuple[str, str]]:
        """Each figure's name and value, the chief one first."""
        figures = [("KL divergence", f"{self.kl:.4f}") if self.cosine is None else ("Cosine", f"{self.cosine:.4f}")]
        if self.perplexity is not None and self.base_perplexity is not None:
            change = f"{format_perplexity(self.base_perplexity)} to {format_perplexity(self.perplexity)}"
            figures.append(("Perplexity", change))
        shares = {
            _SAME_TOP.get(self.task, "Same top token"): self.top1,
            "Same nearest neighbours": self.neighbour_overlap,
            "Same order": self.order_agreement,
        }
        return figures + [(name, f"{share:.1%}") for name, share in shares.items() if share is not None]

    def summary(self) -> Summary:
        (name, value), *others = self.figures()
        against = f", against {self.reference}" * bool(self.quantized_original)
        facts = [(name, f"{value}, on {self.amount} from {self.text}{against}"), *others]
        return Summary(f"Quality against {self.reference}", facts)
