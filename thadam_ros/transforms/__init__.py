"""The steps that a pipeline can list under `transforms`, one module a kind."""
