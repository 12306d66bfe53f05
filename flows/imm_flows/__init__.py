"""The IMM pipeline: cached Prefect flows over an MLflow store."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Prefect, MLflow and the model hub read these on import, and otherwise send usage data. Nothing else may go
# here, since it would also change the user's own code: see environment.py.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}.items():
    os.environ.setdefault(_name, _value)

if TYPE_CHECKING:
    from imm_flows.flows.merge_project import merge_project as merge_project
    from imm_flows.flows.remerge import remerge as remerge
    from imm_flows.flows.report import build_report as build_report
    from imm_flows.flows.study import run_study as run_study
    from imm_flows.flows.update import update_project as update_project
    from imm_flows.prediction import load_model as load_model
    from imm_flows.prediction import predict as predict
    from imm_flows.projects.status import rollback as rollback
    from imm_flows.studies.frames import load_results as load_results
    from imm_flows.verification import verify as verify

# Names load on first use, so that each command imports only what it needs.
_MODULES = {
    "run_study": "flows.study",
    "remerge": "flows.remerge",
    "merge_project": "flows.merge_project",
    "build_report": "flows.report",
    "verify": "verification",
    "predict": "prediction",
    "load_model": "prediction",
    "update_project": "flows.update",
    "rollback": "projects.status",
    "load_results": "studies.frames",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'imm_flows' has no attribute '{name}'")
    return getattr(import_module(f"imm_flows.{_MODULES[name]}"), name)
