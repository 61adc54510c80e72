name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    # As root, so that .ci/run can install and start Slurm.
    container: python:3.14-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # torch is several GB, and the runner's disk is small.
