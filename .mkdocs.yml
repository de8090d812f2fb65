# mkdocs build --strict -f .mkdocs.yml
site_name: calibrax_fn
site_description: Deep metric learning for JAX, as pure functions over pytrees.
use_directory_urls: false

nav:
  - Get started:
      - index.md
      - examples.md
      - choosing.md
      - migrating.md
  - Train an embedding:
      - data.md
      - backbones.md
      - training.md
      - losses.md
      - miners.md
      - references.md
      - checkpoints.md
      - reproducibility.md
  - Evaluate, search and identify:
      - evaluation.md
      - decisions.md
  - Write your own loss:
      - custom-losses.md
  - Scale up:
      - scaling.md
      - benchmarks.md
      - speed.md
  - API reference:
      - api.md
      - api-custom.md
      - api-data.md
      - api-backbones.md
      - api-plots.md
  - Contribute:
      - architecture.md
      - development.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, toc.follow]

hooks: [docs/site_hooks.py]
watch: [README.md, calibrax_fn, examples]
exclude_docs: |
  site_*.py
  __pycache__/
not_in_nav: /examples/

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/site_docstrings.py]
            members_order: alphabetical
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
