"""Whether a run can be repeated bit for bit: the fingerprint of its code, and whatever has spoiled that claim."""

from rollmq.learner.collection.snapshot import MAX_REASONS, SamplerProgress
from rollmq.learner.events.event import Notices
from rollmq.schemas.fingerprint import Fingerprint, differing, listed, other_differences


class Exactness:
    def __init__(self, own: Fingerprint, resumed: SamplerProgress, allow_other_code: bool, notices: Notices) -> None:
        """`own` is what the learner can see of the code. Workers that are admitted add the rest."""
        self._allow_other_code, self._notices = allow_other_code, notices
        self._current = Fingerprint()  # since the start or the resume
        self.fingerprint = resumed.fingerprint or Fingerprint()  # of the whole run
        self.causes = resumed.inexact_causes
        self.code_differs = False  # between workers, or from before the resume
        self._adopt(own)

    def note(self, cause: str) -> None:
        if cause not in self.causes and len(self.causes) < MAX_REASONS:
            self.causes += (cause,)
            self._notices.append(f"The run is not bit-exact: {cause}")

    def check_worker(self, theirs: Fingerprint | None, host: str, local: bool) -> str:
        """Returns why the worker must be refused, or nothing."""
        ours, worker = self._current, f"a worker on {host}"
        if theirs is None:
            self.note(f"{worker} has an older rollmq, which cannot tell what code its env runs. Upgrade it")
        elif ours.name and theirs.name and ours.name != theirs.name:
            self._note_difference(f"{worker} runs the env {theirs.name:.200}, and the run's is {ours.name}")
        elif (files := differing(ours.files | ours.script, theirs.files)) and not self._allow_other_code:
            return _refusal(listed(files), local)
        elif differences := files + other_differences(ours, theirs):
            self._note_difference(f"{worker} differs from the run in {listed(differences)}")
        else:
            self._adopt(theirs)
        return ""

    def _note_difference(self, cause: str) -> None:
        self.code_differs = True
        self.note(cause)

    def _adopt(self, more: Fingerprint) -> None:
        now, before = self._current.merged(more), self.fingerprint
        changes = differing(before.files, now.files) + differing(before.learner_files, now.learner_files)
        changes += other_differences(before, now)
        if before.name and now.name and before.name != now.name:
            changes = [f"the env ({now.name:.200} in place of {before.name})"]
        if changes:
            self._note_difference(f"it was resumed after a change in {listed(changes)}")
        self._current, self.fingerprint = now, before.merged(now)


def _refusal(files: str, local: bool) -> str:
    if local:
        return (
            f"the env's code was edited during the run ({files}), and this worker has loaded the new code. Undo the "
            "edit or keep it, and continue with --resume"
        )
    return (
        f"its code of the env differs from the run's in {files}. Give every machine the same files, or start the "
        "learner with --allow-other-code"
    )
