# The quick part of `.ci/run lint`. Keep ruff's version equal to the one there.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: &ruff [ruff==0.17.8]
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: *ruff
        types_or: [python, pyi]
