"""What the model was shown, for plans, results and the run record."""

from dataclasses import dataclass, field

from workbench.display import Summarised, Summary, Table
from workbench.units import counted

_EXCERPT_CHARACTERS = 160


@dataclass(frozen=True, repr=False)
class DataReport(Summarised):
    """Where a run's samples came from, and how many there were. The defaults describe a run that uses no data."""

    source: str = "none"
    rows_used: int = 0
    rows_cut: int = 0
    rows_dropped: int = 0
    tokens: int = 0
    max_seq_length: int = 0
    lengths: list[int] = field(default_factory=list)
    example: str = ""
    """The first row as the model sees it. No file holds it, so a run that is opened again has none."""
    fingerprint: str = ""
    held_out_source: str = "none"
    held_out_tokens: int = 0
    rows_with_media: int = 0
    """How many of the rows that were used have images or sound."""

    def line(self) -> str:
        """Describes the samples in one line."""
        if not self.rows_used:
            return "no calibration"
        shortest, longest = min(self.lengths, default=0), max(self.lengths, default=0)
        length = f"{longest:,}" if shortest == longest else f"{shortest:,} to {longest:,}"
        rows = counted(self.rows_used, "row")
        if self.rows_with_media:
            rows += f" ({self.rows_with_media:,} with images or sound)"
        losses = "".join(f", {n:,} {what}" for n, what in ((self.rows_cut, "cut"), (self.rows_dropped, "dropped")) if n)
        return f"{self.source}: {rows} of {length} tokens, {self.tokens:,} in all{losses}"

    def summary(self) -> Summary:
        held_out = f"{self.held_out_tokens:,} tokens from {self.held_out_source}" if self.held_out_tokens else "none"
        if not self.rows_used:
            return Summary("No calibration data", [("Held out", held_out)])
        excerpt = repr(self.example[:_EXCERPT_CHARACTERS]) + " ..." * (len(self.example) > _EXCERPT_CHARACTERS)
        facts = [
            ("Source", self.source),
            ("Rows", f"{self.rows_used:,} used, {self.rows_cut:,} cut, {self.rows_dropped:,} dropped"),
            ("Tokens", f"{self.tokens:,}, at most {self.max_seq_length:,} in a row"),
            ("Held out", held_out),
            *([("First row", excerpt)] if self.example else []),
            ("Fingerprint", self.fingerprint),
        ]
        whole = Table("Lines of the first row, as the model sees it", [], [[x] for x in self.example.split("\n")])
        return Summary("Calibration data", facts, tables=[whole] if self.example else [])
