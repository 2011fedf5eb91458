"""What changes as a training's budget is used up."""

from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import ConstantSchedule

from ..config.settings import Settings

_LOG_ROWS = 200
# A small budget must not all go to random play.
_MOST_WARM_UP = 0.2


class Schedules:
    """The learning rate, the warm-up and DQN's exploration follow the share of the budget, not a count of steps."""

    def __init__(self, model: BaseAlgorithm, settings: Settings) -> None:
        self._model, self._settings, self._rate = model, settings, model.lr_schedule(1.0)
        self._rows = 0

    def advance(self, used: float) -> bool:
        """Cheap enough to call at every step. It is true where a row of the logs is due."""
        if used * _LOG_ROWS < self._rows:
            return False
        self._rows = int(used * _LOG_ROWS) + 1
        model, final, dqn = self._model, self._settings.agent.final_rate, self._settings.dqn
        model.lr_schedule = ConstantSchedule(self._rate * min(1.0, final + 2 * (1 - final) * (1 - used)))
        if used >= _MOST_WARM_UP and isinstance(model, OffPolicyAlgorithm):
            model.learning_starts = min(model.learning_starts, model.num_timesteps)
        if isinstance(model, DQN):
            model.exploration_schedule = ConstantSchedule(max(dqn.final_random, 1 - used / dqn.exploration))
        return True
