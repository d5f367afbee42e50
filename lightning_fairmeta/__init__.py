"""Fair learning from little data, for PyTorch Lightning.

The names in ``__all__`` are the public interface. Each is imported on first use, so that a project that
wants one metric does not wait for pandas or Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_fairmeta.comparison.runner import compare as compare
    from lightning_fairmeta.data.module import EpisodicDataModule as EpisodicDataModule
    from lightning_fairmeta.deploy.model import AdaptedModel as AdaptedModel
    from lightning_fairmeta.deploy.model import load as load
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
    from lightning_fairmeta.reporting.callback import FairnessReport as FairnessReport

__version__ = "0.1.0"

_HOMES = {
    "AdaptedModel": "deploy.model",
    "Consistency": "metrics",
    "DecisionBoundaryCovariance": "metrics",
    "DecisionPDFM": "methods.decision",
    "Discrimination": "metrics",
    "Episodes": "functional.episodes",
    "EpisodicDataModule": "data.module",
    "EqualOpportunityGap": "metrics",
    "EqualizedOddsGap": "metrics",
    "FMAML": "methods.presets",
    "FairBatch": "fairbatch.callback",
    "FairBatchClassifier": "fairbatch.classifier",
    "FairBatchSampler": "fairbatch.sampler",
    "FairMAML": "methods.presets",
    "FairnessReport": "reporting.callback",
    "LAFTR": "methods.laftr",
    "MAML": "methods.presets",
    "MaskedMAML": "methods.presets",
    "PDFM": "methods.pdfm",
    "Pretrain": "methods.presets",
    "Rows": "functional.episodes",
    "compare": "comparison.runner",
    "load": "deploy.model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
