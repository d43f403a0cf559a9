"""What the scripts stand on. It is private: the public names are in the scripts' `__all__`."""

from .data import lists  # noqa: F401
from .evaluation import sections  # noqa: F401
from .training import flags  # noqa: F401
