"""What a loader of the user's own holds, as told by a method's arguments and by the first batch."""

from dataclasses import dataclass

from pytorch_lightning import Trainer

from lightning_fairmeta import _lightning
from lightning_fairmeta.data.module import EpisodicDataModule
from lightning_fairmeta.errors import InputError, check_counts, quoted
from lightning_fairmeta.features.schema import Schema
from lightning_fairmeta.functional.episodes import Episodes, check_episodes, check_form
from lightning_fairmeta.labels import TargetType, label_class, label_of_loader


@dataclass(frozen=True)
class LoaderArguments:
    """Each is None where it was not given. An `EpisodicDataModule` needs none of them."""

    num_groups: int | None
    target_type: TargetType | None
    num_classes: int | None

    def __post_init__(self) -> None:
        if self.num_groups is not None:
            check_counts(2, num_groups=self.num_groups)
        if self.num_classes is not None:
            label_of_loader(self.target_type, self.num_classes)
        elif self.target_type is not None:
            label_class(self.target_type)

    def check_against(self, data: EpisodicDataModule) -> None:
        """Refuse those of which the data says otherwise."""
        labels = data.task_table.labels
        kind = f"{labels.name} labels"
        for name, found, holds in (
            ("num_groups", data.num_groups, quoted(data.task_table.groups.names)),
            ("target_type", labels.name, kind),
            ("num_classes", data.num_outputs, f"{kind}, {quoted(labels.class_names)}"),
        ):
            given = getattr(self, name)
            if given not in (None, found):
                raise InputError(f"{name}={given!r}, but the data holds {holds}. Leave {name} out.")

    def schema(self) -> Schema:
        """Give the loader's schema, without the shape of its features."""
        if self.num_groups is None:
            raise InputError("With a loader of your own, give the model num_groups=. Or pass an EpisodicDataModule.")
        return Schema.of_codes(None, self.num_groups, label_of_loader(self.target_type, self.num_classes))


def first_batch(trainer: Trainer, schema: Schema) -> Episodes:
    """Return the first batch of this call's loader, checked and on the CPU. The run still gets it."""
    batch = _lightning.first_batch(trainer)
    check_form(batch)
    batch = batch.to("cpu")
    check_episodes(batch, schema.num_groups, schema.label_type)
    return batch
