# The tests read public data (recorded provider traffic, agent trajectories) that is not part of this repository and
# must lie beside the checkout, in ../shared. Set the repository variable TEST_DATA_REPOSITORY to the owner/name of a
# repository that has that folder's contents at its root. If it is private, also set the secret TEST_DATA_TOKEN.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - name: Check that the test data is named
        if: vars.TEST_DATA_REPOSITORY == ''
        run: |
          echo "::error::Set the repository variable TEST_DATA_REPOSITORY to the owner/name of the test data."
          exit 1
      - uses: actions/checkout@v4
        with:
          path: backstay
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.TEST_DATA_REPOSITORY }}
          token: ${{ secrets.TEST_DATA_TOKEN || github.token }}
          path: shared
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/backstay/llama
          key: llama-${{ hashFiles('backstay/.ci/llama', 'backstay/tests/models/llama/to_gguf.py', 'backstay/tests/models/llama/requirements.txt') }}
      - run: backstay/.ci/run

  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: >-
          python -m pip install --constraint constraints.txt ".[mcp,server]"
          httpx hypothesis pytest pytest-asyncio pytest-timeout
      - run: python -m pytest tests/portable
