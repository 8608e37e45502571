name: Fenceproof
description: Prove the synchronization of a project's GPU kernels, and annotate what breaks it. Needs no GPU.
branding:
  icon: shield
  color: green

inputs:
  config:
    description: The fenceproof.toml or pyproject.toml that lists the kernels. By default, that of the repository's root.
    default: ""
  sarif:
    description: Also write SARIF 2.1.0 to this file.
    default: ""
  junit:
    description: Also write JUnit XML to this file.
    default: ""
  html:
    description: Also write the HTML report to this file.
    default: ""
  cache:
    description: Whether to keep results between runs, so that unchanged kernels are skipped.
    default: "true"
  extras:
    description: Extras to install. "binaries" brings cuobjdump, which reads libraries and executables.
    default: ""

runs:
  using: composite
  steps:
    # The job's own Python and PATH stay as they are.
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false

    - id: install
      name: Install Fenceproof
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        CONFIG: ${{ inputs.config }}
        MATRIX: ${{ toJSON(matrix) }}
      run: |
        # In a container the tool cache lies elsewhere than this Python was built for, so it must be told its library.
        library="$(dirname "$(dirname "$PYTHON")")/lib"
        export LD_LIBRARY_PATH="$library${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/fenceproof"
        "$RUNNER_TEMP/fenceproof/bin/pip" install --quiet --disable-pip-version-check \
          "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
        # A run drops the results that it did not use, so each configuration in each job has a cache of its own.
        scope=$(printf '%s\0' "$GITHUB_WORKFLOW" "$GITHUB_JOB" "$MATRIX" "$CONFIG" | sha256sum | cut -c1-16)
        {
          echo "library=$library"
          echo "key=fenceproof-$scope"
          echo "cache=$RUNNER_TEMP/fenceproof-cache-$scope"
        } >> "$GITHUB_OUTPUT"

    # The results live outside the checkout, so a pull request cannot bring its own.
    - id: restore
      if: inputs.cache == 'true'
      uses: actions/cache/restore@v5
      with:
        path: ${{ steps.install.outputs.cache }}
        key: ${{ steps.install.outputs.key }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.install.outputs.key }}-

    - id: check
      name: Check the kernels
      shell: bash
      env:
        LIBRARY: ${{ steps.install.outputs.library }}
        CACHE: ${{ steps.install.outputs.cache }}
        CONFIG: ${{ inputs.config }}
        SARIF: ${{ inputs.sarif }}
        JUNIT: ${{ inputs.junit }}
        HTML: ${{ inputs.html }}
      run: |
        export LD_LIBRARY_PATH="$LIBRARY${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        text="$RUNNER_TEMP/fenceproof.txt"
        status=0
        "$RUNNER_TEMP/fenceproof/bin/fenceproof" check --format github --text "$text" \
          --cache-dir "$CACHE" ${CONFIG:+--config "$CONFIG"} \
          ${SARIF:+--sarif "$SARIF"} ${JUNIT:+--junit "$JUNIT"} ${HTML:+--html "$HTML"} || status=$?
        # Indented, it is a code block whatever it holds. A summary may have 1 MiB.
        if [ -f "$text" ]; then
          head -c 500000 "$text" | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
          rm "$text"
        fi
        exit "$status"

    # On its own, since the step that `actions/cache` adds does not run after a failure.
    - if: always() && steps.restore.outputs.cache-primary-key
      uses: actions/cache/save@v5
      with:
        path: ${{ steps.install.outputs.cache }}
        key: ${{ steps.restore.outputs.cache-primary-key }}
