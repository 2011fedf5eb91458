from .encoder import Encoder as Encoder
from .inspection.run import inspect_encoder as inspect_encoder
from .outside.load import module_encoder as module_encoder
from .settings import AeSettings as AeSettings
from .store import load_encoder as load_encoder
from .store import load_encoders as load_encoders
from .store import save_encoders as save_encoders
from .train import train_encoder as train_encoder
