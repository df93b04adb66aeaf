name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.9", "3.x"] # the oldest and the newest
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a test reads an old commit
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          check-latest: true
      - run: tests/run --core
      - run: python3 demo/run.py
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a test reads an old commit
          persist-credentials: false
      - run: python3 -m venv .venv && .venv/bin/pip install -r tests/requirements.txt
      - run: python3 doneguard.py check --all --strict --only cheats --only ruff --only format --only mypy
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 50
    container:
      image: debian:12
      # The rigs make namespaces and start a Docker engine, whose data can't lie on an overlay.
      options: --privileged --init
      volumes:
        - /tmp/with-docker
    env:
      LANG: C.UTF-8
    steps:
      - name: Install what .ci/run starts from
        run: |
          apt-get update -q
          apt-get install -qy --no-install-recommends ca-certificates git python3 python3-venv make gcc libc6-dev
          git config --system --add safe.directory "$GITHUB_WORKSPACE"
          git config --system --add safe.directory "$GITHUB_WORKSPACE/.git"
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # a test reads an old commit
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          generate-run-shell: false
      - run: .ci/run
      - run: source .ci/env && tests/run --all --sweep tests/agents tests/languages tests/setup
        shell: bash
