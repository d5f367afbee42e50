"""A model's tie to its data, which its checkpoints keep."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_fairmeta.auditing.task_identity import SeenTasks
from lightning_fairmeta.errors import InputError, check_counts, quoted, warn
from lightning_fairmeta.functional.episodes import (
    Episodes,
    Rows,
    append_groups,
    check_episodes,
    count_constraints,
)
from lightning_fairmeta.functional.networks import build_mlp
from lightning_fairmeta.methods import checkpoints, trainers
from lightning_fairmeta.namespaces import LightningModule
from lightning_fairmeta.tables.schema import Schema

NOT_FITTED = "The model has not been fitted. Call Trainer.fit, or load_from_checkpoint."


class BoundModule(LightningModule):
    """A network that is sized from the data of its first fit, and from then on owns that data's schema."""

    network: nn.Module

    def __init__(
        self,
        network: nn.Module | None,
        num_groups: int | None,
        hidden: Sequence[int],
        group_aware: bool,
    ) -> None:
        super().__init__()
        if network is not None and not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch.nn.Module, but is a {type(network).__name__}.")
        if num_groups is not None:
            check_counts(2, num_groups=num_groups)
        if isinstance(hidden, int):
            raise InputError(f"hidden={hidden} must be a list with each hidden layer's width, such as [{hidden}].")
        for width in hidden:
            check_counts(1, hidden=width)
        self.network = network  # type: ignore[assignment]
        self._own_network = network is not None
        self._num_groups, self._hidden, self._group_aware = num_groups, [int(width) for width in hidden], group_aware
        self._schema: Schema | None = None
        self._seen = SeenTasks()
        self._fitted, self._step_seed = False, 0
        self._said: set[str] = set()

    def setup(self, stage: str) -> None:
        """Size the model from the data, unless an earlier fit or a checkpoint has."""
        if self._fitted:
            return
        self._step_seed = torch.initial_seed() % 2**31
        data = trainers.episodic_data(self.trainer)
        if data is not None and stage != "fit" and not len(data._tasks("train")):
            # Nothing here could size it. Lightning loads a ckpt_path only after this hook.
            return
        if data is not None and self._num_groups not in (None, data.num_groups):
            raise InputError(
                f"num_groups={self._num_groups}, but the data holds {quoted(data._schema.group_names)}. "
                "Leave num_groups out."
            )
        self._bind(data._schema if data else self._schema_of_loader())

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def _keep_plain_settings(self, without: Sequence[str] = ()) -> None:
        """Reduce the saved hyper-parameters to what loads with ``weights_only=True``, less a preset's fixed ones."""
        for name in without:
            del self.hparams[name]
        for name, value in list(self.hparams.items()):
            try:
                self.hparams[name] = checkpoints.plain_setting(value)
            except TypeError:
                del self.hparams[name]
        self._hparams_initial = copy.deepcopy(self.hparams)

    @property
    def _known_schema(self) -> Schema:
        if self._schema is None:
            raise InputError(NOT_FITTED)
        return self._schema

    def _schema_of_loader(self) -> Schema:
        if self._num_groups is None:
            raise InputError("With a loader of your own, give the model num_groups=. Or pass an EpisodicDataModule.")
        shape = None if self._own_network else list(self._sample().support.features.shape[2:])
        return Schema.of_codes(shape, self._num_groups)

    def _sample(self) -> Episodes:
        """Give a batch like those to come."""
        batch = trainers.first_batch(self.trainer)
        check_episodes(batch, self._schema.num_groups if self._schema else self._num_groups or 2)
        return batch

    def _bind(self, schema: Schema) -> None:
        """Take over a schema, and build what depends on it."""
        before, self._schema = self._schema, schema
        if self._own_network:
            return
        if schema.feature_shape is None or len(schema.feature_shape) != 1:
            raise InputError(
                f"The default network takes flat rows, but a row has shape {tuple(schema.feature_shape or ())}. "
                "Give a network of your own with network=."
            )
        if before is None or (before.feature_shape, before.num_groups) != (schema.feature_shape, schema.num_groups):
            inputs = schema.feature_shape[0] + self._group_aware * count_constraints(schema.num_groups)
            self.network = build_mlp(inputs, self._hidden).to(self.device, self.dtype)  # type: ignore[arg-type]

    def _network_rows(self, rows: Rows) -> Rows:
        """Give rows as the network takes them."""
        features, dtype = rows.features, next(self.network.parameters()).dtype
        if features.dtype != dtype and (features.is_floating_point() or not self._own_network):
            features = features.to(dtype)
        if self._group_aware:
            features = append_groups(features, rows.groups, self._known_schema.num_groups)
        return rows if features is rows.features else rows._replace(features=features)

    def _structure(self) -> dict[str, Any]:
        """Give the settings without which a checkpoint's weights would mean something else."""
        return {"network": "your own" if self._own_network else self._hidden, "group_aware": bool(self._group_aware)}

    def _describe(self) -> dict[str, Any]:
        """Give, in plain types, all that the model has learned beside its tensors."""
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "method": type(self).__name__,
            "structure": self._structure(),
            "schema": self._known_schema.to_plain(),
            "seen_tasks": self._seen.to_plain(),
            "step_seed": self._step_seed,
        }

    def _restore(self, entry: dict[str, Any], state: dict[str, Tensor]) -> None:
        """Take over a description, and make room for the tensors of ``state``."""
        self._fitted, self._seen, self._step_seed = True, SeenTasks(entry["seen_tasks"]), entry["step_seed"]
        self._bind(Schema.from_plain(entry["schema"]))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Under ddp_spawn the state dict is all that returns to the parent, whose model was never sized.
        state = super().state_dict(*args, **kwargs)
        if self._fitted and hasattr(state, "_metadata") and not args and not kwargs.get("prefix"):
            state._metadata[""][checkpoints.KEY] = self._describe()
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        metadata = getattr(state_dict, "_metadata", {}).get("", {})
        if checkpoints.KEY in metadata:
            self._restore(checkpoints.read_entry(metadata), state_dict)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[checkpoints.KEY] = self._describe()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = checkpoints.read_entry(checkpoint)
        for name, here in self._structure().items():
            if (saved := entry["structure"].get(name)) == here:
                continue
            advice = f"Hand it back with {name}=" if saved == "your own" else "Build the model as it was trained"
            raise InputError(
                f"The checkpoint is of a {entry['method']} whose {name} is {saved}, but this model's is {here}. "
                f"{advice}; a checkpoint holds weights and no code."
            )
        self._restore(entry, checkpoint["state_dict"])
