"""Learning to see: the denoising autoencoder and the frozen encoder that it leaves."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
