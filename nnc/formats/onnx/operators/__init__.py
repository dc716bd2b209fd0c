"""The converters of the ONNX operators, in one module for each family.

Importing this package imports each of its modules, which registers their converters.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
