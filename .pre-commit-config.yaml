# Set up with: pip install ".[lint]" pre-commit && pre-commit install
# Ruff and mypy come from the active environment, since mypy needs JAX's types.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, jupyter, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(quantopt/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        additional_dependencies: [clang-format==23.1.8]
        files: \.(cc|h)$
