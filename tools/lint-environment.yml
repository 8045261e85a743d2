# What `./run lint` installs.
name: switchyard-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1
  - clang-22=22.1 # Its headers for vector instructions.
  - shellcheck=0.11
  - ruff=0.16
  - mypy=2.3
  - python
