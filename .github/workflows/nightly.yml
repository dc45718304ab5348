# Runs both tiers of the tests, on the newest JAX that the test extra allows and on the newest of all.
# It also tests the swap in other people's trainers.
name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.jax }} JAX
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        jax: [allowed, newest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install ".[test]"
      - if: matrix.jax == 'newest'
        run: pip install --upgrade jax jaxlib optax flax
      - run: pip list
      # Flax can lag behind JAX. The tests that do not import it must still run.
      - run: pytest -n 2 -m "not slow" --continue-on-collection-errors
        env:
          QUANTOPT_NIGHTLY: "1"

  downstream:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: downstream/run
