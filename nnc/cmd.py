"""A typed constructor for every built-in command, such as `cmd.convolution(stride=2)`."""

import typing as _typing

from nnc.commands.activations import *
from nnc.commands.attention import *
from nnc.commands.bitwise import *
from nnc.commands.communication import *
from nnc.commands.compression import *
from nnc.commands.conversion import *
from nnc.commands.convolution import *
from nnc.commands.creation import *
from nnc.commands.detection import *
from nnc.commands.determinant import *
from nnc.commands.dimensions import *
from nnc.commands.elementwise import *
from nnc.commands.fourier import *
from nnc.commands.histogram import *
from nnc.commands.indexing import *
from nnc.commands.logic import *
from nnc.commands.losses import *
from nnc.commands.matrix import *
from nnc.commands.movement import *
from nnc.commands.normalization import *
from nnc.commands.optimizers import *
from nnc.commands.pooling import *
from nnc.commands.quantization import *
from nnc.commands.random import *
from nnc.commands.recurrence import *
from nnc.commands.reduction import *
from nnc.commands.resampling import *
from nnc.commands.rotary import *
from nnc.commands.sorting import *
from nnc.commands.trigonometry import *
from nnc.commands.views import *
from nnc.commands.warping import *

if not _typing.TYPE_CHECKING:  # type checkers would take any name for a command

    def __getattr__(name):
        from nnc.commands.framework.registry import is_built_in, registered
        from nnc.core.errors import missing_attribute

        if name in ("expand", "reshape", "slice", "view"):
            raise AttributeError(f"{name!r} is no command, but a view: call a method, or index")
        if name in ("einsum", "expand_dims", "roll", "split", "squeeze", "stack"):
            raise AttributeError(f"{name!r} is no command, but the function nnc.{name}")
        known = [each for each, declaration in registered.items() if is_built_in(declaration)]
        raise missing_attribute(__name__, name, known)
