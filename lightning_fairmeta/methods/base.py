"""The one base class of the methods, which connects their parts to Lightning's hooks."""

from typing import Any

import pandas as pd
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_fairmeta import _lightning
from lightning_fairmeta.errors import InputError
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes
from lightning_fairmeta.functional.networks import freeze_only, frozen_names, named_weights, trainable
from lightning_fairmeta.methods import callbacks, checkpoints, subclassing, trainer_setup
from lightning_fairmeta.methods.evaluation import Evaluator
from lightning_fairmeta.methods.method import NOT_FITTED, Method
from lightning_fairmeta.methods.optimizer import build_optimizer, names_by_group, names_of
from lightning_fairmeta.methods.training import Training
from lightning_fairmeta.serving.seen import SeenTasks


class MetaLearner(Method):
    """A `Method` that the Trainer can fit, evaluate and save.

    The work at the start and end of Lightning's loops is run by `callbacks.MethodHooks`.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        subclassing.complete_hooks(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.evaluator = Evaluator()
        self._forget_run()

    def _forget_run(self) -> None:
        """Reset what belongs to one call of the Trainer."""
        self._has_begun_fit = False
        self._training = Training()
        self._resumed_groups: list[list[str]] = []

    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook runs early enough to set a default number of steps.
        _lightning.LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if hasattr(trainer, "fit_loop"):
            trainer_setup.prepare(trainer)

    def configure_callbacks(self) -> list[Any]:
        return callbacks.missing_hooks(self.trainer)

    def setup(self, stage: str) -> None:
        self._forget_run()
        self.size_from_data(stage)
        if stage == "fit" and not trainable(self.network):
            raise InputError("The network has no parameter that requires a gradient, so there is nothing to learn.")

    def configure_optimizers(self) -> Any:
        learned = self._learned_parameters()
        added = self._added_parameters()
        if self._resumed_groups:
            weights = named_weights(self)
            learned = [weights[name] for name in self._resumed_groups[0]]
            added = [weights[name] for names in self._resumed_groups[1:] for name in names]
        return build_optimizer(learned, added, self.meta_lr, self._weight_decay)

    def _begin_training(self) -> None:
        self._training.start(self)

    def follow_schedules(self) -> None:
        """Step the schedulers that are due."""
        self._training.schedules.follow(self)

    def training_step(self, batch: Episodes, batch_idx: int) -> Tensor:
        return self._training.step(self, batch, batch_idx)

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Add the gradient of a further term to the next meta-gradient."""
        self._training.follow_changes(self)
        self._descend.expect_backward_pass()
        self.backward_passes += 1
        if self.trainer.world_size > 1:
            # DDP waits for a gradient of every weight.
            loss = loss + 0 * sum(weight.sum() for weight in trainable(self).values())
        super().manual_backward(loss, *args, **kwargs)

    def _end_training(self) -> None:
        """Finish the training loop. A fit that has no step left to take never gets here."""
        self._training.log.warn_if_constant(self.schema.label_type)

    def _end_fit(self) -> None:
        self._training.log.check_learned(self)

    def _report_fit(self) -> None:
        """Print what the user should know of a finished fit. The progress bar is closed by now."""

    def _check_finite(self) -> None:
        self._training.check_finite(self)

    def validation_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        # The Tuner runs Lightning's loops before on_fit_start.
        if self.trainer.state.fn == "fit" and not self._has_begun_fit:
            self._begin_fit()
        self.evaluator.add(self, batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Episodes, batch_idx: int, dataloader_idx: int = 0) -> pd.DataFrame:
        """Give each scored row's ``index``, ``task`` and ``score``; a score above .5 is a positive decision.

        Classes give the ``prediction`` and a score for each, and numbers the ``prediction``.
        With a loader of your own, ``task`` and ``index`` are the row's place in the batch.
        """
        return self.evaluator.predict(self, batch, batch_idx, dataloader_idx)

    # Checkpoints and copies

    def _structure(self) -> dict[str, Any]:
        """Give the settings without which a checkpoint's weights would mean something else."""
        network = checkpoints.USERS_OWN if self.architecture.users_network else self.architecture.hidden
        encoder = None if self._encoder is None else checkpoints.USERS_OWN
        return {"network": network, "encoder": encoder, "group_aware": self.architecture.group_aware}

    def _checkpoint_entry(self) -> dict[str, Any]:
        """Give, in plain types, all that the model has learned beside its tensors."""
        if self.schema is None:
            raise InputError(NOT_FITTED)
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "method": type(self).__name__,
            "structure": self._structure(),
            "schema": self.schema.to_plain(),
            "seen_tasks": self.seen_tasks.to_plain(),
            "step_seed": self._step_seed,
            "fitted": self.fitted,
            "frozen": self._frozen,
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        """Take over an entry, and make room for the tensors of ``state``."""
        self.fitted = entry["fitted"]
        self.seen_tasks = SeenTasks.from_plain(entry["seen_tasks"])
        self._step_seed = entry["step_seed"]
        self._build(Schema.from_plain(entry["schema"]).with_embedder(self._encoder, self.collate_fn))
        frozen_now = frozen_names(self.network)
        self._frozen = frozen_now if entry["frozen"] is None else entry["frozen"]
        # A model that is frozen for inference stays so.
        if not trainable(self.network):
            return
        # Outside a fit, a network that the user hands back also keeps what the user has frozen in it.
        is_handed_back = self.architecture.users_network and not _lightning.is_fitting(self)
        freeze_only(self.network, {*self._frozen, *frozen_now} if is_handed_back else self._frozen)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        optimized = names_by_group(self.trainer.optimizers, self)
        checkpoint[checkpoints.KEY] = self._checkpoint_entry() | {"optimized": optimized}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Lightning goes on to read this very dictionary.
        checkpoint.update(checkpoints.up_to_date(checkpoint))
        entry = checkpoint[checkpoints.KEY]
        checkpoints.check_structure(entry, self._structure())
        self._restore(entry, checkpoint["state_dict"])
        if _lightning.is_fitting(self):
            # The names are unknown too where moving the model off its device replaced its parameters.
            is_recorded = entry["optimized"] and all(entry["optimized"])
            self._resumed_groups = entry["optimized"] if is_recorded else [names_of(self._learned_parameters(), self)]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Under ddp_spawn the state dict is all that returns to the parent, whose model was never sized.
        state = super().state_dict(*args, **kwargs)
        if self.fitted and hasattr(state, "_metadata") and not args and not kwargs.get("prefix"):
            state._metadata[""][checkpoints.KEY] = self._checkpoint_entry()  # noqa: SLF001 (torch)
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = getattr(state_dict, "_metadata", {}).get("", {})
        if checkpoints.KEY in metadata:
            stored = checkpoints.up_to_date({checkpoints.KEY: metadata[checkpoints.KEY], "state_dict": state_dict})
            state_dict = stored["state_dict"]
            self._restore(stored[checkpoints.KEY], state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # It holds this network's own tensors, and a copy makes another when it trains.
        return super().__getstate__() | {"_descend": None}
