name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.12"]
        resolution: [highest]
        include:
          - { os: ubuntu-latest, python: "3.12", resolution: lowest-direct }
          - { os: ubuntu-24.04-arm, python: "3.14", resolution: highest }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - name: Keep the line ends of the test files
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - name: Install the dependencies, at one end of their ranges, and then the package
        run: |
          uv pip install --only-binary :all: --resolution ${{ matrix.resolution }} --requirements pyproject.toml
          uv pip install --editable ".[test]"
        shell: bash
      - name: Test in the locale's encoding
        run: python -m pytest --numprocesses=0 .ci/test_platform.py
      - name: Run the test suite
        run: python -m pytest
        env:
          PYTHONUTF8: "1" # the tests read and write their own files in the default encoding

  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv run --extra dev ruff check .
      - run: uv run --extra dev ruff format --check .
      - run: uv run --extra dev mypy
