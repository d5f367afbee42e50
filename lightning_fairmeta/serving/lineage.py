"""What many tasks' models remember of the folders and of the models from which they come."""

from dataclasses import dataclass, replace

from lightning_fairmeta.serving.folder import Revision
from lightning_fairmeta.serving.model import Model


@dataclass(frozen=True)
class Lineage:
    """The saved and unsaved ancestors of some models. Models that were just adapted have none.

    Attributes:
        bases: The ids of the revisions that they, or the models before them, were loaded from or saved as.
        revisions: All revisions of the last such folder, at that time.
        unsaved: The models before them since then, each with its last period. A save keeps those versions too, since
            the record names them.
    """

    bases: tuple[str, ...] = ()
    revisions: tuple[Revision, ...] = ()
    unsaved: tuple[tuple[Model, str | None], ...] = ()

    def after(self, earlier: Model, last_period: str | None) -> "Lineage":
        return replace(self, unsaved=(*self.unsaved, (earlier, last_period)))
