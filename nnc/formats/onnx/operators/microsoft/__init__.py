"""The converters of the operators that ONNX Runtime defines in the domain `com.microsoft`.

Importing this package imports each of its modules, which registers their converters.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
