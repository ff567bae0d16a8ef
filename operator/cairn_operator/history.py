"""What a rollback restores, since the spec leaves it open: a revision's image, and the commit of its branch."""

from cairn_crds.status import RevisionStatus
from cairn_operator import naming
from cairn_operator.observed import Observed
from cairn_operator.workers import pool_of

_MAX_REVISIONS = 10


def history(observed: Observed) -> list[RevisionStatus]:
    """A revision that never had a ready worker is left out, as its image may be what was wrong."""
    known = {one.revision: one for one in observed.status.history}
    proven = {worker.revision for worker in observed.workers if worker.ready}
    for workload in observed.workloads:
        if (revision := pool_of(workload)[1]) in proven:
            pod = workload["spec"]["template"]
            image, commit = pod["spec"]["containers"][0]["image"], pod["metadata"]["annotations"].get(naming.COMMIT, "")
            known.pop(revision, None)
            known[revision] = RevisionStatus(revision=revision, image=image, model_commit=commit)
    return list(known.values())[-_MAX_REVISIONS:]


def remembered(observed: Observed, revision: str) -> RevisionStatus | None:
    return next((one for one in observed.status.history if one.revision == revision), None)
