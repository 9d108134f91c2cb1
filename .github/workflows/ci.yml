name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # As root on Debian, .ci/run also installs the browser, Slurm and the DICOM tools that some tests need.
    container:
      image: python:3.14-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - run: .ci/run
