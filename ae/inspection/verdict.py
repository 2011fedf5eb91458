"""From measures to a verdict, with the command that mends each fault."""

import shlex
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .measures import Measures, Thing
from .sample import Subject

Grade = Literal["good", "weak", "bad"]

# Each pair is (bad below, weak below). docs/inspect.md lists what known encoders score.
GAIN = (1.0, 2.5)
KEPT = (0.5, 0.7)
LAYOUT = (0.4, 0.75)
# In dB: a fall this far below the encoder's own held-out PSNR is more than chance.
_FALL = 3.0
# In dB: the mean image is this close only to frames that never change.
_FROZEN = 80
# In standard deviations. At the square root of 2, a relit frame is as far from itself as from any other frame.
LIGHT_SHIFT = 1.5
# A thing seen in fewer frames than this may be a glint or a shadow.
_OFTEN = 0.5


class Finding(NamedTuple):
    """`advice` introduces `command`. `thing` is what was lost, if that is the fault."""

    name: str
    grade: Grade
    problem: str
    advice: str
    command: str
    thing: Thing | None = None


def judge(subject: Subject, measures: Measures) -> list[Finding]:
    """The faults, the worst first, or else one finding that is good."""
    if faults := sorted(_faults(subject, measures), key=lambda fault: fault.grade != "bad"):
        return faults
    command = _command("train-agent", _env(subject), "--encoder", subject.path or "ENCODER", "--out", "agent")
    return [Finding("", "good", "The latent keeps what changes in these frames.", "Train an agent on it:", command)]


def _command(*words: object) -> str:
    return shlex.join(["latentpilot", *map(str, words)])


def _env(subject: Subject) -> str:
    return subject.dataset.recipe.id if subject.dataset.recipe else "ENV"


def _train(subject: Subject, *options: object) -> str:
    """The command for a new encoder beside this one, with the same view of the same frames."""
    dataset, spec, old = subject.dataset, subject.spec, subject.path if subject.trained else None
    # A recording is imported into a temporary folder, so it goes by its name.
    words = [*(dataset.folders if len(dataset.folders) > 1 else [dataset]), "--out"]
    words += [f"{(old or 'encoder').removesuffix('.safetensors')}-new.safetensors"]
    words += ["--key", subject.key] if len(dataset.cameras) > 1 else []
    words += ["--crop", ",".join(map(str, spec.crop))] if any(spec.crop) else []
    words += ["--size", "x".join(map(str, spec.seen))] if spec != spec.viewed(spec.crop, None) else []
    return _command("train-ae", *words, *options)


def _grade(value: float, limits: tuple[float, float]) -> Grade:
    return "bad" if value < limits[0] else "weak" if value < limits[1] else "good"


def grade_thing(thing: Thing, measures: Measures) -> Grade:
    grade = _grade(thing.kept, KEPT)
    # Under a moving camera it may be a piece of scenery, which no agent needs.
    return "weak" if grade == "bad" and not (measures.fixed_camera and thing.seen >= _OFTEN) else grade


def _poorly_drawn(measures: Measures, least_gain: float) -> bool:
    """Where a noisy camera watches a small thing, even a perfect encoder gains little over the mean image."""
    if not measures.trained or measures.gain >= least_gain:
        return False
    drawn = max((thing.redrawn or 0.0 for thing in measures.things), default=0.0) >= KEPT[1]
    as_trained = measures.gain > 0 and measures.psnr > measures.trained.val_psnr - _FALL
    return not (drawn and measures.fixed_camera and as_trained)


def _faults(subject: Subject, measures: Measures) -> Iterator[Finding]:
    """The first four would make every other check fail too, so they come alone."""
    trained = measures.trained
    longer = "Train it for longer, on a few thousand varied frames:", _train(subject, "--minutes", 3)
    scores = f"rebuilds frames at {measures.psnr:.1f} dB, where the mean image gives {measures.mean_image_psnr:.1f} dB."
    if measures.mean_image_psnr > _FROZEN:
        advice = "Check the camera, and then record again:", _command("doctor", _env(subject))
        yield Finding("frozen frames", "bad", "The frames are all the same, so there is nothing to keep.", *advice)
    elif len(measures.dead) == measures.latent_dim:
        advice = "Train it again, more gently:", _train(subject, "--set", "ae.learning_rate=1e-3")
        yield Finding("collapsed", "bad", "The latent has collapsed: it is all but the same for every frame.", *advice)
    elif not (trained and _poorly_drawn(measures, GAIN[0])):
        yield from _lesser_faults(subject, measures, longer)
    elif (own_gain := trained.val_psnr - trained.mean_image_psnr) < GAIN[0] + max(0, measures.gain):
        yield Finding("untrained", "bad", f"It has learned next to nothing: it {scores}", *longer)
    else:
        problem = f"It was trained for another scene, where it beat the mean image by {own_gain:.1f} dB. Here it "
        advice = "If the scene is the same, check that the frames are not flipped or BGR. Otherwise fine-tune it:"
        tune = _train(subject, "--from", subject.path or "ENCODER")
        yield Finding("other scene", "bad", problem + scores, advice, tune)


def _lesser_faults(subject: Subject, measures: Measures, longer: tuple[str, str]) -> Iterator[Finding]:
    if lost := [thing for thing in measures.things if grade_thing(thing, measures) != "good"]:
        thing = min(lost, key=lambda thing: grade_thing(thing, measures) != "bad")
        problem = (
            f"It {'loses' if thing.kept < KEPT[0] else 'only partly keeps'} something that moves, seen in "
            f"{thing.seen:.0%} of the frames. Frames alone do not say whether the task needs it."
        )
        advice = "If it does, train a wider encoder for longer:"
        wider = _train(subject, "--latent-dim", 2 * measures.latent_dim if measures.trained else 64, "--minutes", 3)
        yield Finding("lost object", grade_thing(thing, measures), problem, advice, wider, thing)
    if _poorly_drawn(measures, GAIN[1]):
        problem = f"Its reconstructions beat the mean image by only {measures.gain:.1f} dB."
        yield Finding("blurred", "weak", problem, *longer)
    if not measures.trained and (grade := _grade(layout := measures.layout or 0.0, LAYOUT)) != "good":
        problem = f"Only {layout:.0%} of how the frames differ can be read from the latent."
        advice = "Give it more frames if there are only hundreds, or train an encoder on these:"
        yield Finding("lost layout", grade, problem, advice, _train(subject))
    name, shift = max(measures.light.items(), key=lambda item: item[1], default=("", 0.0))
    if shift > LIGHT_SHIFT:
        problem = f"A change of light ({name}) moves the latent by {shift:.1f} standard deviations, "
        advice = "That is harmless if the light never changes. Otherwise train one with the default corruptions:"
        yield Finding(
            "shifts with light", "weak", problem + "further than another frame does.", advice, _train(subject)
        )
