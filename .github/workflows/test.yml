name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    # scripts/setup installs Debian's packages.
    container:
      image: rust:1.95-bookworm
      # One test mounts a FUSE file system.
      options: --shm-size=4g --device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: scripts/test

  oldest-rust:
    runs-on: ubuntu-latest
    container: rust:1.89-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: cargo check --locked

  macos:
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The other tests need /proc, or servers that only scripts/setup installs.
      - run: "cargo test --locked --lib -- policy:: format::"
      - run: cargo test --locked --doc
      - run: scripts/package crate wheel
