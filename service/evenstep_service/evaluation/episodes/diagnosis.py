"""Fixes each usual mistake in turn, and names those whose fixing lowers the error by more than chance would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evenstep_engines.observer import Observer
from evenstep_policy.robots.base import Array
from evenstep_service.evaluation.episodes.candidates import Refused, Running
from evenstep_service.evaluation.episodes.mistakes import Mistake, usual_mistakes
from evenstep_service.evaluation.episodes.scoring import distance, predictions
from evenstep_service.storage.datasets.moments import FrameIndex, FrameIndices, Moments

_FRAMES, _SCREENING_FRAMES, _FINALISTS, _MOST_MISTAKES = 16, 4, 4, 3
# Dozens of fixes are tried, and one of them will always help a little.
_LEAST_GAIN = 0.25  # of the error
_LEAST_STANDARD_ERRORS = 2.5  # of the mean gain over the frames

_Found = tuple[Mistake, float | None, float, float]  # with the figures of its `Finding`


@dataclass(frozen=True)
class Finding:
    """Errors are over the diagnosis's own frames, with the earlier findings fixed."""

    kind: str
    description: str
    error_before: float | None  # None where the policy refused the observations
    error_after: float
    seed_spread: float  # how much another seed changes a frame's error, on average


@dataclass
class Diagnosis:
    frames: int
    tried: int
    not_tried: list[str]  # kinds
    mistakes: list[Finding]


def diagnose(running: Running, moments: Moments, places: FrameIndices, seed: int, observer: Observer) -> Diagnosis:
    """Fixes the worst mistake and looks again, because a large one hides a small one."""
    with_caption = running.predict_with_other_caption is not None
    robot = replace(moments.robot, cameras=tuple(moments.features.cameras))  # the dataset may lack an optional one
    mistakes = list(usual_mistakes(robot, running.format_advice if with_caption else None))
    trial = _Trial(running, moments, list(replace(places, stride=1, most=_FRAMES)), seed)
    fixed, findings = list[Mistake](), list[Finding]()
    while len(fixed) < _MOST_MISTAKES and (found := _worst(trial, fixed, mistakes, observer)):
        mistake, before, after, spread = found
        fixed.append(mistake)
        findings.append(Finding(mistake.kind, mistake.description, before, after, spread))
    return Diagnosis(len(trial.places), len(mistakes), [] if with_caption else ["caption_format"], findings)


@dataclass(frozen=True)
class _Trial:
    running: Running
    moments: Moments
    places: Sequence[FrameIndex]
    seed: int

    def errors(self, fixed: Sequence[Mistake], draw: int = 0) -> Array:
        """One for each frame. All are infinite if the policy refuses any."""
        running, shifts = self.running, np.array([(0, 0), *((m.image_shift, m.action_shift) for m in fixed)])
        predict = running.predict_with_other_caption if any(m.other_caption for m in fixed) else running.predict
        assert predict is not None
        moments, errors = self.moments.read(self.places, *shifts.sum(0).tolist()), []
        for mistake in fixed:
            moments = mistake.fix(moments)
        try:
            for moment, (predicted,) in predictions(predict, moments, self.seed, [draw]):
                for mistake in reversed(fixed):
                    predicted = mistake.in_dataset_terms(predicted)
                errors.append(distance(self.moments.robot, predicted, moment.actions).mean())
        except Refused:
            return np.full(len(self.places), np.inf)
        return np.array(errors)


def _worst(trial: _Trial, fixed: list[Mistake], mistakes: list[Mistake], observer: Observer) -> _Found | None:
    """Every fix is screened on a few frames, and the best are judged on all of them."""
    count, step = len(trial.places), math.ceil(len(trial.places) / _SCREENING_FRAMES)
    mistakes = [each for each in mistakes if each not in fixed]
    if not np.isfinite(before := trial.errors(fixed)).all():  # of these mistakes, only a wrong unit is refused
        mistakes = [each for each in mistakes if each.kind == "angle_unit"]
    # An uneven step, so that episodes of one length are not all met at the same point.
    few = sorted({(index * step + index % step) % count for index in range(_SCREENING_FRAMES)})
    screen, screened = replace(trial, places=[trial.places[index] for index in few]), []
    for done, mistake in enumerate(mistakes, 1):
        screened.append(screen.errors([*fixed, mistake]).mean())
        observer.progress(f"diagnosing, round {len(fixed) + 1}", done, len(mistakes))
    finalists = [mistakes[at] for at in np.argsort(screened)[:_FINALISTS] if screened[at] < before[few].mean()]
    results = [(mistake, trial.errors([*fixed, mistake])) for mistake in finalists]
    for mistake, after in sorted(results, key=lambda result: result[1].mean()):
        if not np.isfinite(after).all():
            continue
        if not np.isfinite(before).all():  # that the policy now answers at all is the evidence
            spread = abs(trial.errors([*fixed, mistake], draw=1) - after).mean()
            return mistake, None, float(after.mean()), float(spread)
        gains = before - after
        if gains.mean() <= max(_LEAST_GAIN * before.mean(), _LEAST_STANDARD_ERRORS * gains.std() / math.sqrt(count)):
            continue
        if gains.mean() > (spread := abs(trial.errors(fixed, draw=1) - before).mean()):
            return mistake, float(before.mean()), float(after.mean()), float(spread)
    return None
