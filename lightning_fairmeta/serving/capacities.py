"""Reading the capacities that a user gives some tasks."""

from lightning_fairmeta.core.capacities import Capacities, read_capacities

__all__ = ["Capacities", "read_capacities"]
