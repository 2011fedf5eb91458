from .lighting import LIGHTS as LIGHTS
