"""What a failure of MLflow's client means for the user: an outage, which may pass, or a refusal, which will not."""

import re

from mlflow.exceptions import MlflowException
from requests import RequestException
from sqlalchemy.exc import OperationalError

from imm.errors import ImmError
from imm_flows.store.records import STEPS_EXPERIMENT, without_credentials

FAILURES = (MlflowException, RequestException, OperationalError)
_REFUSALS = {
    401: "it does not accept your sign-in. Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
    403: f"your user lacks permission. Ask its administrator for EDIT on the experiment {STEPS_EXPERIMENT}, and on "
    "your study's or project's experiment and model. `imm gc` needs MANAGE",
}


class UnreachableError(ImmError):
    """The tracking store does not answer. Trying again may help."""


def explained(error: Exception, uri: str) -> ImmError:
    where, text = without_credentials(uri), without_credentials(str(error))
    if refusal := _REFUSALS.get(_status(error)):
        return ImmError(f"MLflow at {where} refused: {refusal}.")
    database = next((one for one in (error, error.__cause__) if isinstance(one, OperationalError)), None)
    if not database and isinstance(error, MlflowException) and "API request to" not in text:
        return ImmError(f"MLflow at {where} refused: {text[:300]}")
    cause = without_credentials(str(database.orig if database else error)).splitlines()[0]
    cause = "it does not answer" if "Max retries" in cause else cause[:200]
    return UnreachableError(f"Cannot use the MLflow store at {where}: {cause}.")


def _status(error: Exception) -> int:
    # For an artifact, MLflow passes on only the text of the HTTP library's error.
    if stated := re.search(r"\b(40[13]) Client Error", str(error)):
        return int(stated[1])
    return int(error.get_http_status_code()) if isinstance(error, MlflowException) else 0
