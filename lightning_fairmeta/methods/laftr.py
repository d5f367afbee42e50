"""Learning adversarially fair and transferable representations."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fairmeta.backends.batched import BatchedNetwork
from lightning_fairmeta.correction.regression import regression_for
from lightning_fairmeta.errors import InputError, check_amounts
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, Rows, append_groups, clear_padding, join_rows, membership
from lightning_fairmeta.functional.networks import build_mlp, flatten, trainable, with_weights
from lightning_fairmeta.functional.primal_dual import MetaGradient
from lightning_fairmeta.labels import TargetType
from lightning_fairmeta.methods.base import MetaLearner
from lightning_fairmeta.serving.adapting import Adapted


class LAFTR(MetaLearner):
    """Learns codes from which the label can be told and the group cannot (Madras, Creager, Pitassi and Zemel, 2018).

    The encoder, the classifier and a decoder lower:

        loss + reconstruction_weight * squared error - adversary_weight * the adversary's error

    while the adversary lowers its own error: the absolute error of its guess of the group, averaged within each
    group first. At a new task the encoder stays as it is, and a logistic or linear regression is fitted on its codes.

    Args:
        network: A Sequential that ends in a Linear layer, which is the classifier; the rest is the encoder.
        num_groups: The number of protected groups. Needed only with a loader of your own.
        hidden: The widths of the default encoder's layers. The last is the width of the codes.
        adversary_weight: How much hiding the group counts.
        reconstruction_weight: How much it counts that the features can be rebuilt from the codes and the group.
        meta_lr: Adam's step size.
        max_grad_norm: Clip the gradient to this norm.
        encoder: A frozen, pretrained module from a batch of items to (rows, width). It runs once for each
            item of ``from_dataset``, and the network works on its output.
        target_type: binary, multiclass or continuous. Needed only with a loader of your own, as is the next.
        num_classes: The number of classes of a multiclass label.
    """

    weight_argument = "adversary_weight"

    def __init__(
        self,
        network: nn.Module | None = None,
        num_groups: int | None = None,
        hidden: Sequence[int] = (40, 40),
        adversary_weight: float = 1.0,
        reconstruction_weight: float = 1.0,
        meta_lr: float = 0.001,
        max_grad_norm: float | None = None,
        *,
        encoder: nn.Module | None = None,
        target_type: TargetType | None = None,
        num_classes: int | None = None,
    ) -> None:
        super().__init__(
            network, num_groups, hidden, False, meta_lr, max_grad_norm, 0.0, target_type, num_classes, encoder
        )
        check_amounts(adversary_weight=adversary_weight, reconstruction_weight=reconstruction_weight)
        layers = list(network) if isinstance(network, nn.Sequential) else []
        if not (hidden if network is None else len(layers) > 1 and isinstance(layers[-1], nn.Linear)):
            raise InputError("LAFTR needs hidden layers, or a network that is a Sequential and ends in Linear(..., 1).")
        self.save_hyperparameters(ignore=["network", "encoder"])
        self._keep_plain_hparams()
        self._adversary_weight = float(adversary_weight)
        self._reconstruction_weight = float(reconstruction_weight)

    @property
    def _layers(self) -> Any:
        return self.network

    def _schema_of_loader(self, with_shape: bool = False) -> Schema:
        return super()._schema_of_loader(with_shape=True)

    def _build(self, schema: Schema) -> None:
        changed = self.schema != schema
        super()._build(schema)
        if changed:
            last = self._layers[-1]
            columns = schema.num_constraints
            width = last.in_features
            self.decoder = build_mlp(width + columns, [width], prod(schema.feature_shape or [])).to(last.weight)
            self.adversary = build_mlp(width, [width], columns).to(last.weight)

    def _learned_parameters(self) -> list[nn.Parameter]:
        return [weight for part in (self.network, self.decoder, self.adversary) for weight in trainable(part).values()]

    def adversary_error(self, codes: Tensor, rows: Rows) -> Tensor:
        """Give the absolute error of the adversary's guess of the group, averaged within each group first."""
        count = self.schema.num_groups
        errors = (self.adversary(codes).sigmoid() - membership(rows.groups, count).to(codes.dtype)).abs().mean(-1)
        inside = (rows.groups.unsqueeze(-1) == torch.arange(count, device=codes.device)) & rows.mask.unsqueeze(-1)
        sizes = inside.sum(1)
        by_group = (inside * errors.unsqueeze(-1)).sum(1) / sizes.clamp(min=1)
        return (by_group.sum(1) / (sizes > 0).sum(1).clamp(min=1)).mean()

    def _training_episodes(self, batch: Episodes) -> Episodes:
        # Nothing adapts in training, so all of an episode's rows are its query.
        episodes = super()._training_episodes(batch)
        return episodes._replace(query=clear_padding(join_rows(episodes, dim=1)))

    def _meta_gradient(self, episodes: Episodes) -> MetaGradient:
        rows = episodes.query
        label_type = self.schema.label_type
        with BatchedNetwork(self.network, label_type).differentiable():
            codes = _codes(self._layers, rows.features)
        logits = self._logits(self._layers[-1], codes)
        loss = label_type.loss(logits, rows.targets, rows.mask).mean()
        rebuilt = self.decoder(append_groups(codes, rows.groups, self.schema.num_groups))
        errors = (rebuilt - rows.features.flatten(2)).square().mean(-1) * rows.mask
        reconstruction = (errors.sum(1) / rows.mask.sum(1).clamp(min=1)).mean()
        # The adversary sees the codes as they are, while the encoder gets its gradient reversed and weighted.
        opposed = codes.detach() - self._adversary_weight * (codes - codes.detach())
        total = loss + self._reconstruction_weight * reconstruction + self.adversary_error(opposed, rows)
        gradients = torch.autograd.grad(
            total, self._learned_parameters() + self._added_parameters(), materialize_grads=True
        )
        return MetaGradient(flatten(gradients), loss.new_zeros(0), loss.detach(), logits.detach())

    def _logits(self, classifier: nn.Module, codes: Tensor) -> Tensor:
        rows = codes.shape[:-1]
        logits = self.schema.label_type.read_output(classifier(codes).flatten(0, -2), rows.numel())
        return logits.unflatten(0, rows).to(self.dtype)

    @torch.no_grad()
    def _adapt_to(self, support: Rows, unlabelled: Rows) -> Adapted:
        """Fit each task's last layer. A task whose support can teach nothing keeps the network's."""
        label_type = self.schema.label_type
        network: Any = with_weights(self.network, {})
        network[-1] = _plain_copy(network[-1])
        last = next(name for name, layer in network.named_children() if layer is network[-1])
        support = clear_padding(self._on_device(support))
        codes = _codes(network, support.features)
        weights = network[-1].weight.repeat(len(codes), 1, 1)
        biases = network[-1].bias.repeat(len(codes), 1)
        for task in label_type.can_learn_from(support.targets, support.mask).nonzero()[:, 0]:
            mask = support.mask[task]
            fitted = regression_for(label_type).fit(codes[task, mask].cpu(), support.targets[task, mask].cpu())
            weights[task] = fitted[..., :-1]
            biases[task] = fitted[..., -1]
        return Adapted(network, {f"{last}.weight": weights, f"{last}.bias": biases})


def _plain_copy(layer: nn.Linear) -> nn.Linear:
    """Return a layer with the same outputs, that has a bias and is neither pruned nor parametrised."""
    # Pruning's hook updates the weight only when the layer runs.
    bias = layer(layer.weight.new_zeros(layer.in_features))
    plain = nn.utils.skip_init(nn.Linear, layer.in_features, layer.out_features).to(bias)
    plain.load_state_dict({"weight": layer.weight, "bias": bias})
    return plain


def _codes(layers: nn.Sequential, features: Tensor) -> Tensor:
    return layers[:-1](features.flatten(0, 1)).unflatten(0, features.shape[:2])
