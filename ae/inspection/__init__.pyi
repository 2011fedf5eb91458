from .lighting import LIGHTS as LIGHTS
from .run import Inspection as Inspection
from .run import inspect_encoder as inspect_encoder
from .widgets import Explorer as Explorer
