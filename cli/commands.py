"""The commands, in the order of `--help`. Each parses its options, calls the library once, and prints."""

from collections.abc import Callable

import typer

from .declare import OnceOnly
from .info import info
from .record import collect, import_frames
from .train import run, sweep, train_ae, train_agent
from .use import doctor, evaluate, export, inspect

app = typer.Typer(
    help="Teach an agent to act from camera images: learn to see, then learn to act.",
    epilog="Example: latentpilot run Pendulum-v1 --minutes 3",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add(function: Callable[..., None], *examples: str) -> None:
    """The examples' first word is the command's name."""
    epilog = "\n\n".join(["Examples:", *(f"latentpilot {line}" for line in examples)])
    app.command(examples[0].split()[0], cls=OnceOnly, epilog=epilog)(function)


_add(run, "run Pendulum-v1 --minutes 3", "run my_env.py:Arm --max-episode-steps 200 --out arm --minutes 10")
_add(
    collect,
    "collect CarRacing-v3 --out frames --frames 8000",
    "collect CarRacing-v3 --out frames --agent agent --append",
)
_add(import_frames, "import ~/mycar/data --out tub", "import photos --out frames --size 120x160")
_add(
    train_ae,
    "train-ae frames --out encoder.safetensors",
    "train-ae tub --out tub.safetensors --crop 40,0,0,0 --minutes 0.5",
)
_add(
    train_agent,
    "train-agent CarRacing-v3 --encoder encoder.safetensors --out agent --minutes 15",
    "train-agent CartPole-v1 --encoder pole.safetensors --out pole --algo dqn --set dqn.gamma=0.99",
    "train-agent --demos ~/mycar/data --out pilot",
)
_add(evaluate, "evaluate agent --episodes 100", "evaluate agent --env my_env.py:Arm --video arm.mp4")
_add(export, "export agent --out agent.onnx", "export pilot --out pilot.onnx --dataset tub")
_add(
    sweep,
    "sweep Pendulum-v1 --out tuned --trials 12 --steps 40000",
    "sweep Pendulum-v1 --out table --compare latent,pixels,state,random --steps 40000",
)
_add(info, "info frames", "info agent --json")
_add(inspect, "inspect encoder.safetensors frames --out report.html")
_add(doctor, "doctor my_env.py:Arm", "doctor CarRacing-v3 --encoder encoder.safetensors")
