"""A study's table in MLflow."""

from collections import defaultdict
from itertools import islice

from imm_flows.servers.links import link_to_view, save_view
from imm_flows.store.store import Store
from imm_flows.studies.frames import RESULTS

MOST_ROWS = 500
# These parameters are in a row's name already, so they need no column.
_NAMING = ("learner", "merge", "tuned", "variant")


def show_study(store: Store, study: str) -> None:
    """Prepare the study's view, and link to it from the flow run.

    Its columns are the settings that differ between rows of one name, as they do once it has run with other settings.
    """
    experiment = store.experiment(study)
    alike = defaultdict(list)
    for run in islice(store.search([experiment], RESULTS, MOST_ROWS), MOST_ROWS):
        params = run.data.params
        # A tuned row chooses its own settings for each seed.
        seed = params.get("seed") if params.get("tuned") == "True" else None
        alike[(*map(params.get, _NAMING), seed)].append(params)
    differing = {
        name
        for rows in alike.values()
        for name in set().union(*rows) - {"seed", "source"}
        if len({row.get(name) for row in rows}) > 1
    }
    # The data's digest says only that something changed, so it is shown only when no setting says what.
    if any(name.startswith("settings.tasks.") for name in differing):
        differing.discard("settings.data_digest")
    columns = ["metrics.accuracy", "metrics.forgetting", *(f"params.{name}" for name in sorted(differing))]
    save_view(store, experiment, columns, "metrics.accuracy")
    link_to_view(experiment)
