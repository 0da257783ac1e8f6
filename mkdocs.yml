# `mkdocs build --strict` writes the manual to site/, and `mkdocs serve` shows it while you edit.
site_name: normfed
use_directory_urls: false  # The site then also works when it is opened as files.
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network.
  navigation_depth: 2
extra_css: [site/style.css]
exclude_docs: "*.py\n__pycache__/"
hooks: [docs/site/hooks.py]
watch: [normfed, README.md]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /repository/

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            extensions: [docs/site/docstrings.py]
            filters: ["!^_"]
            heading_level: 2
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Recipes:
      - comparing.md
      - tuning.md
      - scores.md
      - sweeps.md
      - floor.md
      - new-clients.md
      - diagnostics.md
      - ablation.md
      - tables.md
      - data.md
      - text.md
      - signals.md
      - own-model.md
      - models.md
      - uploads.md
      - after-training.md
      - methods.md
      - cluster.md
      - ops.md
  - Evidence:
      - choosing-a-norm.md
      - results.md
      - studies.md
      - speed.md
  - How it works:
      - norms.md
      - policies.md
      - training.md
      - partitions.md
      - tasks.md
      - launching.md
      - config.md
      - report.md
      - flax-differences.md
  - Reference:
      - reference/fields.md
      - reference/experiment.md
      - reference/report.md
      - reference/data.md
      - reference/models.md
      - reference/tasks.md
      - reference/federated.md
      - reference/methods.md
      - reference/layers.md
      - reference/ops.md
      - reference/formats.md
      - reference/own-model.md
      - reference/jobs.md
