"""Natural Language Autoencoders in JAX."""

import lazy_loader

# The exports are listed in `__init__.pyi`. Lazy imports keep `nla --help` from loading JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
