"""Fair learning from little data, for PyTorch Lightning.

The names in ``__all__`` are the public interface. Each is imported on first use, so that a project that
wants one metric does not wait for pandas or Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_fairmeta.auditing.decisions import audit as audit
    from lightning_fairmeta.comparison.runner import compare as compare
    from lightning_fairmeta.data.module import EpisodicDataModule as EpisodicDataModule
    from lightning_fairmeta.fairbatch.callback import FairBatch as FairBatch
    from lightning_fairmeta.fairbatch.classifier import FairBatchClassifier as FairBatchClassifier
    from lightning_fairmeta.fairbatch.sampler import FairBatchSampler as FairBatchSampler
    from lightning_fairmeta.functional.episodes import Episodes as Episodes
    from lightning_fairmeta.functional.episodes import Rows as Rows
    from lightning_fairmeta.methods.decision import DecisionPDFM as DecisionPDFM
    from lightning_fairmeta.methods.laftr import LAFTR as LAFTR
    from lightning_fairmeta.methods.pdfm import PDFM as PDFM
    from lightning_fairmeta.methods.presets import FMAML as FMAML
    from lightning_fairmeta.methods.presets import MAML as MAML
    from lightning_fairmeta.methods.presets import FairMAML as FairMAML
    from lightning_fairmeta.methods.presets import MaskedMAML as MaskedMAML
    from lightning_fairmeta.methods.presets import Pretrain as Pretrain
    from lightning_fairmeta.metrics import Consistency as Consistency
    from lightning_fairmeta.metrics import DecisionBoundaryCovariance as DecisionBoundaryCovariance
    from lightning_fairmeta.metrics import Discrimination as Discrimination
    from lightning_fairmeta.metrics import EqualizedOddsGap as EqualizedOddsGap
    from lightning_fairmeta.metrics import EqualOpportunityGap as EqualOpportunityGap
    from lightning_fairmeta.metrics import ImpactRatio as ImpactRatio
    from lightning_fairmeta.reporting.callback import FairnessReport as FairnessReport
    from lightning_fairmeta.serving.adapted_tasks import AdaptedTasks as AdaptedTasks
    from lightning_fairmeta.serving.loading import load as load
    from lightning_fairmeta.serving.model import AdaptedModel as AdaptedModel
    from lightning_fairmeta.serving.task_correction import TaskCorrection as TaskCorrection

__version__ = "0.4.0"

_MODULES = {
    "auditing.decisions": ["audit"],
    "comparison.runner": ["compare"],
    "data.module": ["EpisodicDataModule"],
    "serving.adapted_tasks": ["AdaptedTasks"],
    "serving.loading": ["load"],
    "serving.model": ["AdaptedModel"],
    "serving.task_correction": ["TaskCorrection"],
    "fairbatch.callback": ["FairBatch"],
    "fairbatch.classifier": ["FairBatchClassifier"],
    "fairbatch.sampler": ["FairBatchSampler"],
    "functional.episodes": ["Episodes", "Rows"],
    "methods.decision": ["DecisionPDFM"],
    "methods.laftr": ["LAFTR"],
    "methods.pdfm": ["PDFM"],
    "methods.presets": ["FMAML", "FairMAML", "MAML", "MaskedMAML", "Pretrain"],
    "metrics": [
        "Consistency",
        "DecisionBoundaryCovariance",
        "Discrimination",
        "EqualOpportunityGap",
        "EqualizedOddsGap",
        "ImpactRatio",
    ],
    "reporting.callback": ["FairnessReport"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
