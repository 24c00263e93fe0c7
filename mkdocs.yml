site_name: lightning_fk
# The pages then open from the disk too, with no server.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            extensions: [scripts/show_defaults.py]
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - concepts.md
  - findings.md
  - By question:
      - collapse.md
      - overfitting.md
      - drift.md
      - classes.md
      - plasticity.md
      - compare.md
      - wrong-labels.md
  - By tool:
      - lightly: lightly.md
      - huggingface.md
      - loops.md
      - gpus.md
      - metrics.md
  - In detail:
      - monitor.md
      - features.md
      - curves.md
      - dashboard.md
      - shaping.md
      - analysis.md
  - Reference:
      - reference/index.md
      - reference/tracking.md
      - reference/shaping.md
      - reference/results.md
      - reference/metrics.md
      - reference/analysis.md
      - reference/kernels.md
  - Measurements:
      - which-curve.md
      - which-penalty.md
      - performance.md
      - thesis.md
  - The project:
      - limits.md
      - development.md
