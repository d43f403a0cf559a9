"""What the scripts stand on. It is private: the public names are in the scripts' `__all__`."""

from . import flags, lists, sections  # noqa: F401  (and, through these, all the others)
