"""Any action space of a fixed size can be played."""

import msgspec
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence, Text, Tuple

from latentpilot.data import LatentpilotError, Recipe
from latentpilot.data.envs.actions import ActionMap, map_actions
from latentpilot.data.realtime.limit import Limit

MIXED = Dict([("move", Box(-2, 2, (2,))), ("tool", Discrete(3, start=4)), ("grip", Discrete(2))])


@pytest.mark.parametrize(
    ("space", "chosen_from"),
    [
        (MIXED, Box(-1, 1, (6,))),
        (Dict(only=Discrete(4)), Discrete(4)),
        (Tuple([Discrete(3, start=-1), MultiBinary(2), MultiDiscrete([[2, 5]])]), MultiDiscrete([3, 2, 2, 2, 5])),
        (Dict({7: Tuple([Box(0, 0.1, (), np.float64), Dict(a=Box(0, 9, (2, 1), np.uint8))])}), Box(-1, 1, (3,))),
        (OneOf([Box(0, 1, (2,)), Discrete(3)]), Box(-1, 1, (6,))),
        (Text(3, min_length=1, charset="ab"), MultiDiscrete([2, 3, 3])),
    ],
)
def test_every_choice_is_an_action_and_can_be_found_again(space, chosen_from):
    actions = msgspec.json.decode(msgspec.json.encode(map_actions(space, Recipe("test"))), type=ActionMap)
    assert actions == map_actions(space, Recipe("test")) and actions.space == chosen_from
    chosen_from.seed(0)
    ends = [chosen_from.low, chosen_from.high] if isinstance(chosen_from, Box) else []
    values = np.array([actions.to_env(choice) for choice in ends + [chosen_from.sample() for _ in range(200)]])
    assert all(actions.nested(row) in space for row in values)
    np.testing.assert_allclose([values.min(0).ravel(), values.max(0).ravel()], [actions.low, actions.high], atol=0.05)
    np.testing.assert_allclose([actions.to_env(choice) for choice in actions.from_env(values)], values, atol=1e-6)


def test_a_class_among_floats_is_the_one_with_the_best_score():
    actions = map_actions(MIXED, Recipe("test"))
    action = actions.nested(actions.to_env(np.array([0.5, -1, 0.1, -0.9, 0.2, 0.01])))
    assert (action["move"].tolist(), action["tool"], action["grip"]) == ([1, -2], 6, 1)


def test_in_real_time_floats_are_limited_and_classes_change_at_once():
    recipe = Recipe("test", neutral=(0, 0, 4, 0), max_change=(0.5, 0.25))
    actions = map_actions(MIXED, recipe)
    assert actions.to_env(Limit(actions, recipe)(np.array([1, 1, -1, -1, 1, 1]))).tolist() == [0.5, 0.25, 6, 1]
    with pytest.raises(LatentpilotError, match=r"whole numbers in 4\.\.6"):
        Limit(actions, Recipe("test", neutral=(0, 0, 4.5, 0)))


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (Dict(path=Sequence(Discrete(2))), {}, "no fixed size"),
        (Dict(), {}, "nothing to choose"),
        (Dict(push=Box(-np.inf, np.inf, (1,))), {}, "env.action_bound"),
        (Discrete(3), {"action_matrix": ((1.0,),)}, "env.action_matrix is for continuous"),
        (Discrete(3), {"action_bound": 1.0}, "env.action_bound is for continuous"),
    ],
)
def test_what_cannot_apply_is_refused(space, settings, message):
    with pytest.raises(LatentpilotError, match=message):
        map_actions(space, Recipe("test", **settings))


def test_a_presets_matrix_lets_the_discrete_variant_be():
    recipe = Recipe("CarRacing-v3", {"continuous": False}, action_matrix=((1, 0), (0, 1), (0, -1)))
    assert map_actions(Discrete(5), recipe).space == Discrete(5)
