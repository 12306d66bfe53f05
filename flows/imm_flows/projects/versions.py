"""A project's registered model in MLflow, as it is at one moment."""

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from imm.errors import ImmError
from imm_flows.projects.ledger import Entry, Ledger
from imm_flows.store.records import Ref
from imm_flows.store.store import Store, unless_it_exists

CHAMPION = "champion"
MODEL_FOLDER = "model"
UPDATE_TAG = "update"


def model_run(store: Store, entry: Entry) -> Run:
    """The run that holds the files of the entry's model."""
    return store.resolve(Ref(**store.record(entry.run_id).step["model"]))


class Versions:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._client, self._name = ledger, ledger.store.client, ledger.project
        self.model: RegisteredModel | None = None
        self.listed: dict[int, ModelVersion] = {}
        try:
            self.model = self._client.get_registered_model(self._name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        token = None
        while self.model:
            # A project's name cannot contain a quotation mark, so it is safe in a query.
            page = self._client.search_model_versions(f"name = '{self._name}'", page_token=token)
            self.listed |= {int(one.version): one for one in page}
            if not (token := page.token):
                break

    @property
    def champion(self) -> int | None:
        """The version that the alias points to."""
        return int(self.model.aliases[CHAMPION]) if self.model and CHAMPION in self.model.aliases else None

    def holds(self, number: int, entry: Entry) -> bool:
        """Whether the version of that number is the entry's model."""
        if (version := self.listed.get(number)) is None:
            return False
        if version.tags.get(UPDATE_TAG) == entry.run_id:
            return True
        # Anyone can edit a tag in MLflow, but not the run that a version came from.
        if version.run_id != model_run(self._ledger.store, entry).info.run_id:
            return False
        self._client.set_model_version_tag(self._name, str(number), UPDATE_TAG, entry.run_id)
        return True

    def create_model(self, tags: dict[str, str] | None = None) -> None:
        if self.model is None:
            with unless_it_exists():
                self._client.create_registered_model(self._name, tags)

    def add(self, entry: Entry, wanted: int | None = None) -> int:
        """Register the entry's model as the version `wanted` if that is free, or else under a number never used.

        MLflow only counts upwards, and starts again from 1 in a new registered model. So a number is skipped by
        making that version and deleting it. A run that was cut short may have left either kind behind.
        """
        highest = max(self._ledger.makers, default=0)
        left = sorted(number for number, one in self.listed.items() if one.tags.get(UPDATE_TAG) == entry.run_id)
        while True:
            number = left.pop(0) if left else self._create(entry)
            if number == wanted or number > highest:
                return number
            self._client.delete_model_version(self._name, str(number))

    def _create(self, entry: Entry) -> int:
        # A server accepts a version only from the run that holds its files.
        holder = model_run(self._ledger.store, entry)
        source = f"{holder.info.artifact_uri}/{MODEL_FOLDER}"
        tags = {"batch": entry.batch, UPDATE_TAG: entry.run_id}
        return int(self._client.create_model_version(self._name, source, holder.info.run_id, tags).version)

    def can_add(self, entry: Entry) -> bool:
        """Whether the run with the entry's model is still there."""
        try:
            model_run(self._ledger.store, entry)
        except ImmError:
            return False
        return True
