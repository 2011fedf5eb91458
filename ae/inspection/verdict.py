"""From measures to a verdict, with what to do about each fault."""

from dataclasses import dataclass
from typing import Literal

from ..encoder import Statistics
from .measures import Measures, Thing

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

_RETRAIN = "Train it for longer (latentpilot train-ae --minutes 3), on a few thousand varied frames."


@dataclass(frozen=True)
class Finding:
    name: str
    grade: Grade
    problem: str
    advice: str


@dataclass(frozen=True)
class Verdict:
    grade: Grade
    summary: str
    advice: str
    findings: list[Finding]


def grade_of(value: float, limits: tuple[float, float]) -> Grade:
    return "bad" if value < limits[0] else "weak" if value < limits[1] else "good"


def judge(measures: Measures) -> Verdict:
    if cause := _root_cause(measures):
        findings = [cause]
    else:
        found = (check(measures) for check in (_lost_thing, _poor_picture, _light_shift))
        findings = sorted((finding for finding in found if finding), key=lambda finding: finding.grade != "bad")
    if findings:
        return Verdict(findings[0].grade, findings[0].problem, findings[0].advice, findings)
    summary = "The latent keeps what changes in these frames."
    return Verdict("good", summary, "Train an agent on it, with latentpilot train-agent.", [])


def _noisy_but_drawn(measures: Measures, trained: Statistics) -> bool:
    """Where a noisy camera watches a small thing, even a perfect encoder gains little over the mean image."""
    drawn = max((thing.redrawn or 0.0 for thing in measures.things), default=0.0) >= KEPT[1]
    return drawn and measures.fixed_camera and measures.gain > 0 and measures.psnr > trained.val_psnr - _FALL


def _root_cause(measures: Measures) -> Finding | None:
    """A fault that would make every other check fail too."""
    if measures.mean_image_psnr > _FROZEN:
        problem = "The frames are all the same, so there is nothing for an encoder to keep."
        return Finding("frozen frames", "bad", problem, "Check the camera with latentpilot doctor, and record again.")
    if len(measures.dead) == measures.latent_dim:
        problem = "The latent has collapsed: it is all but the same for every frame."
        return Finding("collapsed", "bad", problem, "Train it again on these frames, with a lower ae.learning_rate.")
    trained = measures.trained
    if trained is None or measures.gain >= GAIN[0] or _noisy_but_drawn(measures, trained):
        return None
    scores = f"{measures.psnr:.1f} dB, where the mean image gives {measures.mean_image_psnr:.1f} dB"
    if trained.val_psnr - trained.mean_image_psnr < GAIN[0]:
        return Finding("untrained", "bad", f"It has learned next to nothing: it rebuilds frames at {scores}.", _RETRAIN)
    return Finding(
        "other scene",
        "bad",
        f"It was trained for another scene. It reached {trained.val_psnr:.1f} dB there, but here only {scores}.",
        "Train one on these frames with latentpilot train-ae, or fine-tune this one with --from. "
        "If the scene is the same, check that the frames are not flipped or BGR.",
    )


def grade_thing(thing: Thing, measures: Measures) -> Grade:
    grade = grade_of(thing.kept, KEPT)
    # Under a moving camera it may be a piece of scenery, which no agent needs.
    return "weak" if grade == "bad" and not (measures.fixed_camera and thing.seen >= _OFTEN) else grade


def _lost_thing(measures: Measures) -> Finding | None:
    lost = [thing for thing in measures.things if grade_thing(thing, measures) != "good"]
    if not lost:
        return None
    thing = min(lost, key=lambda thing: grade_thing(thing, measures) != "bad")
    return Finding(
        "lost object",
        grade_thing(thing, measures),
        f"It {'loses' if thing.kept < KEPT[0] else 'only partly keeps'} something that moves, "
        f"seen in {thing.seen:.0%} of the frames. If the task depends on that, an agent will suffer.",
        "Crop away what does not matter (--crop), keep more pixels (--size), raise --latent-dim, or train for longer.",
    )


def _poor_picture(measures: Measures) -> Finding | None:
    if measures.trained:
        if measures.gain >= GAIN[1] or _noisy_but_drawn(measures, measures.trained):
            return None
        problem = f"Its reconstructions beat the mean image by only {measures.gain:.1f} dB."
        return Finding("blurred", "weak", problem, _RETRAIN)
    if (grade := grade_of(layout := measures.layout or 0.0, LAYOUT)) == "good":
        return None
    return Finding(
        "lost layout",
        grade,
        f"Only {layout:.0%} of how the frames differ can be read from the latent.",
        "Give it more frames if there are only hundreds, or train one on these with latentpilot train-ae.",
    )


def _light_shift(measures: Measures) -> Finding | None:
    name, shift = max(measures.light.items(), key=lambda item: item[1], default=("", 0.0))
    if shift <= LIGHT_SHIFT:
        return None
    return Finding(
        "shifts with light",
        "weak",
        f"A change of light ({name}) moves the latent by {shift:.1f} standard deviations, "
        "further than a wholly different frame does.",
        "That is harmless if the light never changes. Otherwise train with latentpilot train-ae and its corruptions.",
    )
