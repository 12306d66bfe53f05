"""The flow that merges a project's stored batches again, into a new champion."""

from imm_flows.execution.dispatcher import Dispatcher
from imm_flows.flows.hosting import flow_store, hosted_flow
from imm_flows.projects.config import read_project
from imm_flows.projects.ownership import check_inbox
from imm_flows.projects.registry import open_project
from imm_flows.projects.remerge import Merged, merge_again
from imm_flows.projects.status import project_lock_name
from imm_flows.steps.replay import Request


@hosted_flow("imm-merge-project")
def merge_project(
    project: str,
    without: list[str] | None = None,
    rename: list[str] | None = None,
    drop: list[str] | None = None,
    decay: float | None = None,
    method: str | None = None,
    alpha: list[float] | float | None = None,
    inputs: str | None = None,
) -> Merged:
    """Register a new champion that is made from what the batches left in the store. It needs none of their data.

    `without` names batches as `imm status` does, each of `rename` is OLD=NEW, and `drop` names classes. `method` and
    `alpha` merge the weights anew, and `inputs` holds unlabelled examples by which the class moments follow them.
    """
    settings = read_project(project)
    with flow_store() as store, store.workspace.lock(project_lock_name(settings)):
        registry = open_project(store, settings)
        registry.check_champion_is_ours()
        check_inbox(registry)
        request = Request(without or (), rename or (), drop or (), decay, method, alpha, inputs)
        return merge_again(Dispatcher(store, settings.device), registry, request)
