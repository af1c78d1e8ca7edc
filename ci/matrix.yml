# The cross-vendor matrix for GitHub Actions. To use it, copy it to .github/workflows/.
#
# The GPU jobs need self-hosted runners labelled `nvidia` and `amd`, with the GPU's driver and a C++ compiler. Switch
# each on by setting a repository variable, NVIDIA_TORCH_INDEX or AMD_TORCH_INDEX, to the package index that has the
# build of PyTorch for it. They never run for a pull request, whose code anyone may have written.
name: matrix

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: matrix-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  hosted:
    runs-on: ubuntu-24.04
    container: debian:12  # its archive has the LLVM that ci/toolchains.sh installs
    timeout-minutes: 120
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates g++ git python3-venv
      - uses: actions/checkout@v4
      - uses: actions/checkout@v4
        with:
          repository: ROCm/rocWMMA
          ref: rocm-6.2.2
          path: .rocwmma
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install the compilers and portakern
        run: |
          ci/toolchains.sh
          . ci/environment.sh
          install_into .venv-matrix nvidia,amd,opencl
      - name: Compile and emulate every target
        run: |
          . .toolchains/env.sh
          export ROCWMMA_INCLUDE="$PWD/.rocwmma/library/include"
          .venv-matrix/bin/portakern matrix --save reports/hosted.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-hosted
          path: reports/hosted.json

  nvidia:
    if: github.event_name != 'pull_request' && vars.NVIDIA_TORCH_INDEX != ''
    runs-on: [self-hosted, linux, nvidia]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Install PyTorch and portakern
        env:
          TORCH_INDEX: ${{ vars.NVIDIA_TORCH_INDEX }}
        run: |
          python3 -m venv .venv-matrix
          .venv-matrix/bin/pip install torch --index-url "$TORCH_INDEX"
          .venv-matrix/bin/pip install ".[nvidia]"
      - run: .venv-matrix/bin/portakern matrix --target gpu --save reports/nvidia.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-nvidia
          path: reports/nvidia.json

  amd:
    if: github.event_name != 'pull_request' && vars.AMD_TORCH_INDEX != ''
    runs-on: [self-hosted, linux, amd]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - name: Install PyTorch and portakern
        env:
          TORCH_INDEX: ${{ vars.AMD_TORCH_INDEX }}
        run: |
          python3 -m venv .venv-matrix
          .venv-matrix/bin/pip install torch --index-url "$TORCH_INDEX"
          .venv-matrix/bin/pip install ".[amd]"
      - run: .venv-matrix/bin/portakern matrix --target gpu --save reports/amd.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report-amd
          path: reports/amd.json

  merge:
    needs: [hosted, nvidia, amd]
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: report-*
          path: reports
          merge-multiple: true
      - name: Install portakern
        run: |
          python3 -m venv .venv-matrix
          .venv-matrix/bin/pip install .
      - name: Merge the reports
        run: >
          .venv-matrix/bin/portakern matrix --merge reports/*.json
          --save merged/matrix.json --junit merged/matrix.xml --markdown merged/matrix.md
      - name: Show the table
        if: ${{ !cancelled() }}
        run: cat merged/matrix.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: matrix
          path: merged
      - name: Fail for a job that left no report
        if: contains(needs.*.result, 'failure')
        run: exit 1
