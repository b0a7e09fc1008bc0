name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          # The check of the public API compares with the last release.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install && rustup component add rustfmt clippy
      - run: .ci/run

  gpu-parity:
    # A pull request may come from anyone, so it never reaches the self-hosted machine.
    if: github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    env:
      TB_REQUIRE_GPU: "1"
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --release -p tb-prune --test devices --test cli
      - name: Parity under compute-sanitizer
        env:
          CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER: compute-sanitizer --error-exitcode 1
          TB_PARITY_CASES: "16"
        run: cargo test --release -p tb-prune --test devices -- cuda --skip large --skip more_than
