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

  - name: update
    entrypoint: imm_flows.flows.update.update_project
    parameters: {project: "{{ $IMM_PROJECT }}"}
    schedules:
      - cron: "0 3 * * 1"
    concurrency_limit: 1
    work_pool: {name: imm}
