"""Fair learning from little data, for PyTorch Lightning.

The names in ``__init__.pyi`` are the public interface. Each is imported on first use, so that a project that
wants one metric does not wait for pandas or Lightning.
"""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
