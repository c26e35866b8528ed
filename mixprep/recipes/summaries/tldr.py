"""A post and its reference summary."""

from collections import Counter
from collections.abc import Set

from mixprep.recipes.base import BadRow, Prepared, text_faults
from mixprep.recipes.summaries.shared import SummaryRecipe
from mixprep.sources.batch import Batch
from mixprep.store.columns import sequence_columns


class TldrRecipe(SummaryRecipe):
    roles = ("subreddit", "title", "post", "summary")
    limits = (48, 560)
    preset_limits = (53, 562)

    @staticmethod
    def matches(columns: Set[str]) -> bool:
        return {"post", "summary"} <= columns

    def reads(self) -> tuple[str, ...]:
        return (*self.shape.cutter.format.fields, "summary")

    def __call__(self, batch: Batch) -> Prepared:
        summaries, counts = batch.column("summary"), Counter[str]()
        bad = {at: BadRow(at, batch.name("summary"), fault) for at, fault in text_faults(summaries).items()}
        names = {field: batch.name(field) for field in self.shape.cutter.format.fields}
        fields = {field: batch.column(field) for field in names}
        self.check_fields(fields, names, bad)
        queries = self.queries(self.shape, fields, bad, counts)
        texts = [f" {summaries[at]}" for at in queries.kept.tolist()]
        response = self.responses(self.shape, "reference_response", texts, queries)
        counts.update({name: int(rows.sum()) for name, rows in response.facts.items()})
        trained = ~response.ids.leading(response.prompt_length)
        common = sequence_columns(response.ids, trained, self.encoder.spec.info.size)
        return Prepared(
            queries.columns | response.columns | common, queries.kept, list(bad.values()), counts=counts
        )
