# `prefect deploy --all` registers these flows with the server at PREFECT_API_URL. See docs/deployment.md.
# A worker runs a flow in a temporary folder, so give it absolute paths.
name: imm
pull: []

deployments:
  - name: study
    entrypoint: imm_flows.flows.study.run_study
    parameters: {study: digits}
    work_pool: {name: imm}

  - name: merge
    entrypoint: imm_flows.flows.remerge.remerge
    work_pool: {name: imm}
