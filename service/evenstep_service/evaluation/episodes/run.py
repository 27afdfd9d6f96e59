"""One evaluation, from a dataset and its policies to all that its reports need.

One policy is loaded at a time. The first decodes the frames into a temporary file, from which the others read them.
When that is full, they all take their turn and it is emptied.
"""

import gc
import logging
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import chain, islice, takewhile
from typing import BinaryIO

from evenstep_engines.observer import Observer
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_policy.robots.base import Array
from evenstep_service.evaluation.episodes.candidates import Candidate, Refused, Running
from evenstep_service.evaluation.episodes.diagnosis import Diagnosis, diagnose
from evenstep_service.evaluation.episodes.scoring import BATCH, Score, Tally, predictions
from evenstep_service.observability.terminal import one_line
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.moments import FrameIndex, FrameIndices, Moment, Moments

logger = logging.getLogger(__name__)

SPOOL_BYTES = 4 * 2**30  # about 2,000 frames of DROID's three cameras


@dataclass
class Evaluation:
    """`score` and `diagnosis` are about the first policy."""

    moments: Moments
    seed: int
    policies: list[Tally]
    score: Score
    left_out: dict[str, str] = field(default_factory=dict)  # checkpoints of a training run, with the reasons
    diagnosis: Diagnosis | None = None


def common_robot(candidates: Sequence[Candidate]) -> Robot:
    """Returns what all of them can be scored on: the shortest chunk, from the longest history."""
    first, robots = candidates[0], [each.robot for each in candidates]
    free = ("name", "columns", "chunk", "state_rows", "one_wording")
    for other in candidates:
        for name in ("layout", *(each.name for each in fields(Robot) if each.name not in free)):
            ours, theirs = getattr(first.robot, name), getattr(other.robot, name)
            if set(ours) != set(theirs) if name == "cameras" else ours != theirs:
                problem = f"{first.name} and {other.name} differ in {name}, {ours} against {theirs}"
                raise SettingsError(f"--compare: {problem}; need the same")
    chunk, state_rows = min(each.chunk for each in robots), max(each.state_rows for each in robots)
    return replace(first.robot, chunk=chunk, state_rows=state_rows, one_wording=all(r.one_wording for r in robots))


def evaluate(
    candidates: Sequence[Candidate],
    moments: Moments,
    places: FrameIndices,
    seed: int,
    observer: Observer,
    with_diagnosis: bool = False,
    with_whole_episode: bool = False,
) -> Evaluation:
    robot, shown = moments.robot, next(iter(places)).episode
    tallies = [Tally(each.name, each.step, robot, shown) for each in candidates]
    result = Evaluation(moments, seed, list(tallies), Score(robot, shown))
    scored = {place.frame for place in takewhile(lambda place: place.episode is shown, places)}
    has_gaps = with_whole_episode and (places.most is not None or places.stride > robot.chunk)
    unscored = set(range(0, shown.length, robot.chunk)) - scored if has_gaps else set()
    wanted = chain((FrameIndex(shown, frame) for frame in sorted(scored | unscored)), islice(places, len(scored), None))
    walk = _Walk(result, observer, wanted, len(places) + len(unscored), unscored)
    walk.mixed_wordings = len({each.robot.one_wording for each in candidates}) > 1
    while tallies[0].seen < walk.total:
        with tempfile.TemporaryFile() as spool:
            with _running(candidates[0], tallies[0], observer) as running:
                if with_diagnosis and result.diagnosis is None:
                    result.diagnosis = diagnose(running, moments, places, seed, observer)
                walk.lead(running, spool if len(candidates) > 1 else None)
            del running
            for candidate, tally in zip(candidates[1:], tallies[1:], strict=True):
                if tally in result.policies:
                    walk.follow(candidate, tally, spool)
    return result


@contextmanager
def _running(candidate: Candidate, tally: Tally, observer: Observer) -> Iterator[Running]:
    gc.collect()  # the previous policy's weights
    with candidate.run(observer) as running:
        if tally.fingerprint not in ("", running.fingerprint):
            raise EvenstepError(f"{candidate.name} changed during the evaluation; run it again")
        tally.fingerprint = running.fingerprint
        yield running


@dataclass
class _Walk:
    """Takes the policies through the frames."""

    result: Evaluation
    observer: Observer
    remaining: Iterator[FrameIndex]
    total: int
    unscored: set[int]  # frames of the episode that is plotted, which only fill the plot's gaps
    mixed_wordings: bool = False

    def lead(self, running: Running, spool: BinaryIO | None) -> None:
        """Runs the first policy until the frames end or the spool is full."""
        result, tally = self.result, self.result.policies[0]
        room = min(SPOOL_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        while batch := list(result.moments.read(islice(self.remaining, BATCH))):
            if self.mixed_wordings and any(" | " in each.observation.prompt for each in batch):
                problem = "the policies' trainers read a task of several wordings (a | b) differently"
                raise SettingsError(f"--compare: {problem}; evaluate each by itself")
            try:
                answers = list(predictions(running.predict, batch, result.seed, range(2 if spool else 1)))
            except Refused as error:
                raise EvenstepError(f"{tally.name}: {error}{_explanation(result.diagnosis)}") from None
            for moment, (predicted, *reseeded) in answers:
                result.score.trace.add(moment, moment.actions)
                if self._add(tally, moment, predicted, predicted):
                    result.score.add(moment, predicted, *reseeded)
            if spool is not None:
                try:
                    pickle.dump([(moment, chunks[0]) for moment, chunks in answers], spool)
                    spool.flush()
                except OSError as error:
                    raise SettingsError(f"cannot keep decoded frames: {error.strerror}; set TMPDIR") from None
                if spool.tell() >= room:
                    return

    def follow(self, candidate: Candidate, tally: Tally, spool: BinaryIO) -> None:
        """Runs another policy on the spool. One bad checkpoint of a training run does not end the evaluation."""
        spool.seek(0)
        try:
            with _running(candidate, tally, self.observer) as running:
                while tally.seen < self.result.policies[0].seen:
                    batch, firsts = zip(*pickle.load(spool), strict=True)
                    answers = predictions(running.predict, batch, self.result.seed)
                    for (moment, (predicted,)), first in zip(answers, firsts, strict=True):
                        self._add(tally, moment, predicted, first)
        except EvenstepError as error:
            if not candidate.is_of_a_run:
                raise EvenstepError(f"{candidate.name}: {error}") from None
            logger.warning("%s", one_line(f"{candidate.name} is left out: {error}"))
            self.result.left_out[candidate.name] = str(error)
            self.result.policies.remove(tally)

    def _add(self, tally: Tally, moment: Moment, predicted: Array, first: Array) -> bool:
        """Returns whether the frame is scored."""
        tally.seen += 1
        tally.trace.add(moment, predicted)
        self.observer.progress(one_line(f"evaluating {tally.name}"), tally.seen, self.total)
        if is_scored := moment.place.episode != tally.trace.episode or moment.place.frame not in self.unscored:
            tally.add(moment, predicted, first)
        return is_scored


def _explanation(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "; --diagnose may find the cause"
    found = "; ".join(f"{each.description} ({each.kind})" for each in diagnosis.mistakes)
    return f". Diagnosis: {found or 'none of the usual mistakes explains it'}"
