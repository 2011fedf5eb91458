"""Small camera envs to try things on, and to copy. Importing this registers them with Gymnasium."""

import gymnasium as gym

from .reach import Reach as Reach

for _name, _entry, _arguments in (
    ("Reach", "reach:Reach", {}),
    ("ReachDiscrete", "reach:Reach", {"discrete": True}),
    ("ReachSparse", "reach:Reach", {"sparse": True}),
    ("ReachDepth", "cameras:DepthReach", {}),
    ("ReachTwoChannel", "cameras:TwoChannelReach", {}),
    ("ReachTwoCameras", "cameras:TwoCameraReach", {}),
    ("Rooms", "rooms:Rooms", {}),
    ("Puck", "puck:Puck", {}),
    ("ImageGoal", "goals:ImageGoal", {}),
    ("StackedGoal", "goals:StackedGoal", {}),
    ("ArmGoal", "arm:ArmGoal", {}),
    ("ArmTarget", "arm:ArmTarget", {}),
    ("ReacherPicture", "reacher:ReacherPicture", {}),
):
    gym.register(f"latentpilot/{_name}-v0", f"{__name__}.{_entry}", kwargs=_arguments)
