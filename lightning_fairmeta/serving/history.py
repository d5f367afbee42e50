"""The audit of the decisions that a model has recorded."""

from lightning_fairmeta.auditing.result import Audit
from lightning_fairmeta.auditing.rows import Request
from lightning_fairmeta.serving.model import Model
from lightning_fairmeta.serving.record import Record


def audit_record(model: Model, record: Record, request: Request, window: int) -> Audit:
    """Judge a record as `audit` judges the log that it counts."""
    raise NotImplementedError
