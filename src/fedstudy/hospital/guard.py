"""What a real site asks of a task, beyond its being part of the approved study."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedstudy.data.cohort.splits import Trial
from fedstudy.federation.failure import RefusedError
from fedstudy.federation.site import Site
from fedstudy.federation.store import Checkpoints
from fedstudy.federation.task import Task
from fedstudy.federation.wire import Message, hashed
from fedstudy.hospital import ledger
from fedstudy.hospital.policy import Policy
from fedstudy.methods.meta.site_fits import FitOwnSlopes
from fedstudy.methods.method import Arm
from fedstudy.methods.own_model import ReleasePredictor
from fedstudy.study.scope import outside_study

ENDED = "ended"  # a file in a run's folder, once its stores are gone


class _Trained(Message):
    digests: dict[str, str] = {}  # by trial, the digest of the task that trained it in this round


@dataclass(frozen=True)
class Guard:
    kit: Path
    study: str
    run: str
    variant: str
    policy: Policy
    fingerprint: str
    folder: Path  # of the run
    within_study: Callable[[Site, Task[Any]], None]

    def admit(self, site: Site, task: Task[Any]) -> None:
        self.within_study(site, task)
        if not self.run and not task.before_run:
            raise outside_study("it belongs to no run")
        if task.release == "model" and not self.policy.allow_models:
            raise RefusedError("allow_models", "allow_models is false, and the hub asked for a model.")
        needed = task.is_needed(site) if isinstance(task, ReleasePredictor) else isinstance(task, FitOwnSlopes)
        if task.release == "model" and not needed:
            raise outside_study("that model stays here")
        if not self.policy.allow_wide_fits and task.shows_records(site):
            cause = "allow_wide_fits is false, and the records are too few to hide in the gradients."
            raise RefusedError("allow_wide_fits", cause)
        if (step := task.once()) is not None:
            fields = vars(task)
            self._train_once(site.arm(fields["arm"], Arm), fields["trials"], step, task)

    def _train_once(self, arm: Arm, trials: list[Trial], step: str, task: Task[Any]) -> None:
        """Lets a round be repeated only by the same task. Another would be one more round, with the same noise."""
        if arm.dp and (self.folder / ENDED).exists():
            raise RefusedError("extra-round", "The run has ended, and to train for it again would spend more privacy.")
        rounds, name = Checkpoints(self.folder / "rounds"), str((self.variant, arm.name, step))
        if arm.dp and rounds.is_damaged(name):
            raise RefusedError("damaged-record")
        digest = hashed(task, before=self.fingerprint.encode())
        before = (rounds.find(name, _Trained) or _Trained()).digests
        if any(before.get(str(trial), digest) != digest for trial in trials):
            raise RefusedError("extra-round", f"Arm {arm.name} has had its {step} already, from other weights.")
        ledger.charge(self.kit, self.study, self.run, self.variant, arm, trials, self.policy.max_epsilon)
        rounds.save(name, _Trained(digests=before | {str(trial): digest for trial in trials}))
