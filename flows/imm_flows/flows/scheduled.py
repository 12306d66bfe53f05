"""Deploys a project's update on a schedule, and runs it until stopped: `python -m THIS PROJECT CRON ZONE`."""

import re
import sys

from prefect import serve
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from imm_flows.flows.update import update_project
from imm_flows.projects.config import read_project

if __name__ == "__main__":
    project, cron, zone = sys.argv[1:]
    deployment = RunnerDeployment.from_flow(
        update_project,
        name=re.sub(r"[^\w-]", "-", read_project(project).name),
        schedule=Cron(cron, timezone=zone),
        parameters={"project": project},
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    # The schedule stays on, so a run that fell due while this was stopped starts when it is back.
    serve(deployment, limit=1, pause_on_shutdown=False, print_starting_message=False)
