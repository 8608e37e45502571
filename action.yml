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

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false

    - name: Install Fenceproof
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/fenceproof"
        "$RUNNER_TEMP/fenceproof/bin/pip" install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"

    # The results live outside the checkout, so a pull request cannot bring its own.
    - if: inputs.cache == 'true'
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/fenceproof-cache
        key: fenceproof-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: fenceproof-${{ github.job }}-

    - name: Check the kernels
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        SARIF: ${{ inputs.sarif }}
        JUNIT: ${{ inputs.junit }}
        HTML: ${{ inputs.html }}
      run: |
        text="$RUNNER_TEMP/fenceproof.txt"
        : > "$text"
        status=0
        "$RUNNER_TEMP/fenceproof/bin/fenceproof" check --format github --text "$text" \
          --cache-dir "$RUNNER_TEMP/fenceproof-cache" ${CONFIG:+--config "$CONFIG"} \
          ${SARIF:+--sarif "$SARIF"} ${JUNIT:+--junit "$JUNIT"} ${HTML:+--html "$HTML"} || status=$?
        # Indented, it is a code block whatever it holds. A summary may have 1 MiB.
        head -c 500000 "$text" | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
        exit "$status"
