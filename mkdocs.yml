# `make docs` builds the manual as a site. Everything that the site loads is part of it.
site_name: nnc
site_description: A tensor command executor and static graph runtime
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: |
  *.py
  __pycache__/
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
hooks: [docs/links.py, docs/reference.py]

theme:
  name: material
  font: false
  icon: {logo: material/graph-outline}
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  # Without the dot, a search for `quantize` would not find `nnc.quantize`.
  - search: {separator: '[\s\-.,()]+'}
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            docstring_style: null
            filters: ["!.*"]
            inherited_members: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_source: false

# docs/links.py adds the pages that lie outside docs/, and docs/reference.py the API reference.
nav:
  - Start:
      - Overview: index.md
      - installing.md
      - tutorial.md
      - examples/index.md
      - pytorch.md
      - ccv.md
      - performance.md
      - CHANGELOG.md
  - How to:
      - running-models.md
      - writing-models.md
      - training.md
      - fine-tuning.md
      - quantization.md
      - serving.md
      - onnx-export.md
      - extending.md
  - Topics:
      - Computing:
          - tensors.md
          - functions.md
          - running-commands.md
          - gradients.md
          - layers.md
          - cuda.md
      - Graphs:
          - graphs.md
          - control-flow.md
          - data-dependent-shapes.md
          - sessions.md
          - memory.md
          - inspecting.md
      - Training:
          - training-data.md
          - checkpoints.md
          - mpi.md
      - ONNX:
          - onnx.md
          - onnx-import.md
          - onnx-control-flow.md
  - Reference:
      - commands.md
      - command-line.md
      - graph-files.md
      - input-files.md
      - onnx-operators.md
  - Internals:
      - architecture.md
      - architecture-kernels.md
      - architecture-compiler.md
      - architecture-eager.md
      - testing.md
