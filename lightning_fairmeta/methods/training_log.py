"""What a fit's steps add up to: the means over the processes, the logged figures, and signs of a failed fit."""

from typing import Any

from torch import Tensor, nn

from lightning_fairmeta.errors import InputError, quoted, warn
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Rows
from lightning_fairmeta.functional.networks import flatten, unflatten
from lightning_fairmeta.functional.primal_dual import MetaGradient
from lightning_fairmeta.labels import LabelType
from lightning_fairmeta.methods.figures import TrainingFigures
from lightning_fairmeta.methods.optimizer import names_of
from lightning_fairmeta.processes import Processes


class TrainingLog:
    """Collects the steps since the figures were last logged. A step calls `average` and then `add`."""

    def __init__(self) -> None:
        self._figures = TrainingFigures()
        self._sums: Tensor | None = None
        self._rates: tuple[Tensor, ...] = ()
        self._initial_values: list[tuple[Tensor, Tensor]] = []

    @property
    def is_due(self) -> bool:
        """Whether the current step is one that is logged."""
        return self._sums is not None

    def average(self, meta: MetaGradient, query: Rows, schema: Schema, trainer: Any) -> MetaGradient:
        """Return the mean of the processes' meta-gradients. A logged step's sums travel in the same exchange."""
        self._figures.add_decisions(meta.logits, query)
        self._sums = self._figures.measure(schema) if _is_logged(trainer) else None
        if trainer.world_size == 1:
            return meta
        # Nothing here passes through DDP's hooks.
        parts = [meta.gradient, meta.violations, meta.loss]
        if self._sums is not None:
            parts.append(self._sums.to(meta.loss))
        means = unflatten(Processes.of(trainer).mean(flatten(parts)), parts)
        if self._sums is not None:
            self._sums = means.pop()
        gradient, violations, loss = means
        return MetaGradient(gradient, violations, loss, meta.logits)

    def add(self, meta: MetaGradient) -> None:
        """Record the loss and the violations of what `average` returned."""
        self._figures.add_means(meta)

    def is_finite(self) -> bool:
        return self._figures.is_finite()

    def report(self) -> dict[str, Tensor]:
        """Return the figures of a step that is due, with each constraint's ``violations``, and start anew."""
        assert self._sums is not None
        figures = self._figures.report(self._sums)
        self._rates = self._figures.rates
        self._figures = TrainingFigures()
        return figures

    def warn_if_constant(self, label_type: LabelType) -> None:
        """Warn if the last logged steps gave nearly all rows one prediction."""
        if not self._rates or not label_type.is_nearly_constant(*self._rates):
            return
        variety = label_type.describe_variety(*(float(rates.nanmean()) for rates in self._rates))
        message = (
            f"The model is nearly constant: on its training tasks {variety}. That makes every gap small without "
            "being fair. Train for longer, or loosen the bound."
        )
        if label_type.has_favourable:
            message += " Where a label is rare, rank rows by predict_proba. A network must give logits."
        warn(message)

    def watch(self, parameters: list[nn.Parameter]) -> None:
        """Remember the values of some parameters, for `check_learned`."""
        self._initial_values = [(weight, weight.detach().cpu().clone()) for weight in parameters]

    def check_learned(self, model: nn.Module) -> None:
        """Refuse watched parameters that have neither changed nor got a gradient."""
        unchanged = [weight for weight, initial in self._initial_values if weight.detach().cpu().equal(initial)]
        unused = [weight for weight in unchanged if weight.grad is not None and not weight.grad.any()]
        if unused:
            raise InputError(
                f"The parameters {quoted(names_of(unused, model))} do not learn, since no loss depends on them. "
                "Use them in the network or the constraint, or freeze them until they are used."
            )


def _is_logged(trainer: Any) -> bool:
    step = trainer.global_step + 1
    interval = trainer.log_every_n_steps
    return (interval > 0 and step % interval == 0) or trainer.is_last_batch or step == trainer.max_steps
