"""The accelerators that the device suite runs on, behind one interface."""

from contextlib import contextmanager

import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import SingleDeviceStrategy

from tests import helpers


class Gpu:
    device, tolerance = torch.device("cuda", 0), 1e-4

    def trainer(self, **options):
        return helpers.trainer(accelerator="cuda", devices=1, **options)

    def leave_no_room(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 1))

    @contextmanager
    def never_waiting(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


class AnyDevice(CPUAccelerator):
    def setup_device(self, device):
        pass


class Emulator:
    tolerance = 1e-6

    def __init__(self, has_float64):
        from tests.devices import emulator

        self.device, self.hardware = emulator.DEVICE, emulator.hardware
        self.hardware.has_float64 = has_float64

    def trainer(self, **options):
        strategy = SingleDeviceStrategy(self.device, accelerator=AnyDevice())
        return helpers.trainer(accelerator="auto", strategy=strategy, **options)

    def leave_no_room(self, monkeypatch):
        monkeypatch.setattr(self.hardware, "free_bytes", 0)

    @contextmanager
    def never_waiting(self):
        before = self.hardware.waits
        yield
        if self.hardware.waits > before:
            raise RuntimeError("called a synchronizing operation")
