"""What uvicorn serves in the processes of the workspace's own servers."""

from starlette.responses import RedirectResponse
from starlette.routing import Route

from imm_flows.servers.addresses import REDIRECT, last_mlflow_address
from imm_flows.startup import collect_rarely


def prefect() -> object:
    collect_rarely()
    from prefect.server.api.server import create_app

    application = create_app()
    # A browser keeps the part after `#` when it is forwarded, and that part names MLflow's page.
    application.router.routes.insert(0, Route(f"{REDIRECT}/", lambda _: RedirectResponse(last_mlflow_address())))
    return application
