#!/usr/bin/env bash
# A shared tracking server that also serves the artifacts. See README.md beside this file.
set -euo pipefail

artifacts=${1:?usage: server.sh ARTIFACT_FOLDER_OR_URI [PORT]}
# MLflow reads the address from the environment, which keeps it out of the process list.
: "${MLFLOW_BACKEND_STORE_URI:?set it to postgresql+psycopg2://USER@HOST/DATABASE}"
host=${LISTEN_ON:-127.0.0.1}

options=(--host "$host" --port "${2:-5000}" --workers "${WORKERS:-2}" --artifacts-destination "$artifacts")
if [ -n "${MLFLOW_AUTH_CONFIG_PATH:-}" ]; then
  options+=(--app-name basic-auth)
elif [ "$host" != 127.0.0.1 ]; then
  echo "Refusing to listen on $host without authentication: set MLFLOW_AUTH_CONFIG_PATH." >&2
  exit 1
fi

export DO_NOT_TRACK=1 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI= MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec mlflow server "${options[@]}"
