"""The tasks on which a fit of `DecisionPDFM` keeps its correction up to date."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_fairmeta.correction import blend, refusals
from lightning_fairmeta.correction.prior import Correction, correcting
from lightning_fairmeta.correction.tasks import ScoredTasks
from lightning_fairmeta.functional.episodes import Episodes, Rows, join_rows, unpadded


@dataclass
class WholeTasks:
    """The training and validation tasks, each once with many rows.

    Attributes:
        proxies: Marks the inputs from which the group may be estimated. None stands for all.
        check: Whether a fit that would mislead is refused.
    """

    training: list[Episodes]
    validation: list[Episodes]
    balanced_support: bool
    proxies: Tensor | None
    check: bool
    users_network: bool

    def fit_to_features(self, correction: Correction) -> None:
        """Fit the pooled regression and the model of the group once, since the scorer does not affect them."""
        self._fit_models(correction, [join_rows(batch, dim=1) for batch in self.training + self.validation])

    @correcting()
    def _fit_models(self, correction: Correction, batches: Sequence[Rows]) -> None:
        training = [task for batch in batches[: len(self.training)] for task in unpadded(batch)]
        validation = [task for batch in batches[len(self.training) :] for task in unpadded(batch)]
        self._linear = blend.fit_linear(training, validation, correction.label_type)
        # Trees say little of what a user's own network can learn, as from images.
        if self.check and not self.users_network:
            refusals.check_rare_label(correction.aim, training, self._linear)
        self._group_logits = correction.fit_groups(batches, self.proxies)

    @correcting()
    def fit(self, correction: Correction, scored: Sequence[ScoredTasks], is_trained: bool) -> str | None:
        """Fit a correction to the scores of all batches. Return the reason to refuse it, if there is one."""
        if correction.rule.reads_hidden_layer:
            self._fit_models(correction, [batch.rows for batch in scored])
        if validation := scored[len(self.training) :]:
            share = blend.choose_blend(validation, self._linear, correction.label_type)
        else:
            share = 1.0 if self.users_network else 0.5
        blend.set_blend(correction.rule, scored, self._linear, share)
        batches = [
            batch._replace(group_logits=logits) for batch, logits in zip(scored, self._group_logits, strict=True)
        ]
        refusal = correction.fit(batches, self.balanced_support, is_trained)
        return refusal if self.check else None
