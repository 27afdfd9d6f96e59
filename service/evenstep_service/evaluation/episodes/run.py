"""One evaluation, from a dataset and one or two policies to all that its reports need."""

import gc
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from evenstep_engines.observer import Observer
from evenstep_policy.errors import EvenstepError, SettingsError
from evenstep_service.evaluation.episodes.candidates import Candidate, Refused
from evenstep_service.evaluation.episodes.diagnosis import Diagnosis, diagnose
from evenstep_service.evaluation.episodes.scoring import Comparison, Score, predictions
from evenstep_service.storage.datasets.features import Robot
from evenstep_service.storage.datasets.moments import FrameIndices, Moment, Moments


@dataclass
class Evaluation:
    moments: Moments
    seed: int
    policies: list[tuple[str, str]]  # the name and the fingerprint of the first, and of any second
    score: Score
    comparison: Comparison | None = None
    diagnosis: Diagnosis | None = None


def evaluate(
    first: Candidate,
    second: Candidate | None,
    moments: Moments,
    places: FrameIndices,
    seed: int,
    with_diagnosis: bool,
    observer: Observer,
) -> Evaluation:
    def read(phase: str) -> Iterator[Moment]:
        total = len(places)
        for done, moment in enumerate(moments.read(places)):
            observer.progress(phase, done, total)
            yield moment
        observer.progress(phase, total, total)

    if second is not None:
        _check_comparable(first.robot, second.robot)
    result = Evaluation(moments, seed, [], Score(first.robot))
    with tempfile.TemporaryFile() as spool:
        comparison = result.comparison = None if second is None else Comparison(first.robot, spool)
        with first.run(observer) as running:
            result.policies.append((first.name, running.fingerprint))
            if with_diagnosis:
                result.diagnosis = diagnose(running, moments, places, seed, observer)
            try:
                for moment, chunks in predictions(running.predict, read("evaluating"), seed, range(1 + bool(second))):
                    result.score.add(moment, chunks[0])
                    if comparison is not None:
                        comparison.add_first(moment, *chunks)
            except Refused as error:
                raise EvenstepError(f"{error}{_explanation(result.diagnosis)}") from None
        del running
        if second is not None and comparison is not None:
            gc.collect()  # the first policy's weights
            with second.run(observer) as running:
                result.policies.append((second.name, running.fingerprint))
                comparison.add_second(predictions(running.predict, read("comparing"), seed))
    return result


def _explanation(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "; --diagnose may find the cause"
    found = "; ".join(f"{each.mistake.description} ({each.mistake.kind})" for each in diagnosis.findings)
    return f". Diagnosis: {found or 'none of the usual mistakes explains it'}"


def _check_comparable(first: Robot, second: Robot) -> None:
    for name in ("cameras", "layout", "absolute", "rate_hz", "chunk"):
        if (ours := getattr(first, name)) != (theirs := getattr(second, name)):
            raise SettingsError(f"--compare: the policies differ in {name}, {ours} against {theirs}; need the same")
    if second.state_rows > first.state_rows:
        raise SettingsError("--compare: the second policy needs more rows of state than the first; swap them")
