"""Running steps as Prefect tasks: in this process, in others, or on Dask."""
