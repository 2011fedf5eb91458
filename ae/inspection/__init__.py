"""What an encoder keeps and what it loses: the measures, the verdict, the report and the notebook's widgets."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
