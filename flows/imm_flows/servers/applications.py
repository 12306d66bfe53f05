"""What uvicorn serves in the processes of the workspace's own servers."""

import os
from pathlib import Path

from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Route

from imm_flows.servers.addresses import REDIRECT, last_mlflow_address
from imm_flows.startup import collect_rarely


def prefect() -> object:
    collect_rarely()
    from prefect.server.api.server import create_app
    from starlette.testclient import TestClient

    from imm_flows.servers.prefect_database import create_prefect_database

    create_prefect_database(os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"])
    application = create_app()
    # A browser keeps the part after `#` when it is forwarded, and that part names MLflow's page.
    application.router.routes.insert(0, Route(f"{REDIRECT}/", lambda _: RedirectResponse(last_mlflow_address())))
    # Routes are built when a request first passes them. This builds them all while the client is still importing.
    TestClient(application).get("/api/none")
    return application


def mlflow() -> object:
    """MLflow's own server, whose first page also makes the prepared views the browser's defaults."""
    collect_rarely()
    from jinja2 import Template
    from mlflow.server import app, constants
    from mlflow.server.fastapi_app import create_fastapi_app

    from imm_flows.servers.links import view_of, with_views
    from imm_flows.store.store import Store

    store = Store()
    os.environ[constants.BACKEND_STORE_URI_ENV_VAR] = store.uri
    os.environ[constants.ARTIFACT_ROOT_ENV_VAR] = store.workspace.artifacts.as_uri()
    page = Path(str(app.static_folder), "index.html").read_text("utf-8")
    script = Template(Path(__file__).with_name("defaults.html").read_text("utf-8"))

    def first_page(_: object) -> HTMLResponse:
        views = {one.experiment_id: view_of(one)["state"] for one in with_views(store)}
        return HTMLResponse(page.replace("</head>", f"{script.render(views=views)}</head>"))

    application = create_fastapi_app()
    application.router.routes.insert(0, Route("/", first_page))
    return application
