name: nnU-Net master

# Finds a change in nnU-Net's internals before it is released.
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    container:
      image: python:3.14-bookworm
      options: --init --shm-size=2g
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - run: scripts/install test
      - run: scripts/test-upstream "nnunetv2 @ git+https://github.com/MIC-DKFZ/nnUNet.git@master"
