site_name: affectnet
site_description: Speech emotion research on PyTorch Lightning
strict: true
use_directory_urls: false
validation: {omitted_files: warn, anchors: warn}

theme:
  name: readthedocs
  highlightjs: false  # Pygments highlights at build time, without a request to a CDN.

hooks: [scripts/docs_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature: false
            show_source: false
            docstring_options: {warnings: false}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}

# tests/project/test_docs.py runs the pages' examples in this order.
nav:
  - index.md
  - Tutorials:
      - tutorials/first-model.md
      - tutorials/own-labels.md
      - tutorials/words-or-voice.md
      - tutorials/lightning.md
      - tutorials/finnaffect.md
      - tutorials/meld.md
  - How-to guides:
      - how-to/data.md
      - how-to/public-corpora.md
      - how-to/features.md
      - how-to/preprocessing.md
      - how-to/robustness.md
      - how-to/training.md
      - how-to/end-to-end.md
      - how-to/studies.md
      - how-to/cross-corpus.md
      - how-to/reports.md
      - how-to/predict.md
      - how-to/speakers.md
      - how-to/serve.md
      - how-to/export.md
      - how-to/distributed.md
      - how-to/extending.md
  - Explanation:
      - explanation/splits.md
      - explanation/model.md
      - explanation/statistics.md
      - explanation/architecture.md
      - benchmarks.md
  - Reference:
      - reference/commands.md
      - reference/configuration.md
      - reference/extractors.md
      - reference/steps.md
      - reference/python.md
      - reference/manifest.md
      - reference/run-directory.md
      - reference/ready-model.md
      - reference/pretrained-models.md
      - reference/glossary.md
