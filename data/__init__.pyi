from .collect import record as record
from .dataset import Dataset as Dataset
from .envs.pool import EnvPool as EnvPool
from .envs.recipe import Recipe as Recipe
from .errors import LatentpilotError as LatentpilotError
from .spec import FrameSpec as FrameSpec
from .writer import DatasetWriter as DatasetWriter
