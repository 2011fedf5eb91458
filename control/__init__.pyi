from .agent import Agent as Agent
from .agent_files import load_agent as load_agent
from .vec_encode import VecEncode as VecEncode
from .workflows.collect import collect as collect
from .workflows.evaluate import evaluate as evaluate
from .workflows.run import run as run
from .workflows.train_ae import train_ae as train_ae
from .workflows.train_agent import train_agent as train_agent
