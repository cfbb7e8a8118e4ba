# Zensical's settings. `make docs` builds the manual into build/site.
# Its pages open as files and fetch nothing.
site_name: purenet
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: |
  *.py
  __pycache__/
extra_css: [reference/_site.css]
watch: [purenet]

validation:
  invalid_links: true
  invalid_link_anchors: true

theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight: {default_lang: python}  # For the indented examples of docstrings.
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/reference/_docstrings.py]
            filters: ["!^_", "^__call__$"]
            # One entry may describe several arguments.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - install.md
      - guide.md
      - from-flax.md
      - from-pytorch.md
      - pitfalls.md
  - Models:
      - models.md
      - layers.md
      - losses.md
      - published-models.md
      - language-models.md
      - inspection.md
      - interop.md
  - Data:
      - data.md
      - preparing-data.md
  - Training:
      - training.md
      - runs.md
      - sweeps.md
      - scaling.md
  - How to:
      - how-to/recipe.md
      - how-to/own-layer.md
      - how-to/own-loop.md
      - how-to/fine-tuning.md
      - how-to/text-classifier.md
      - how-to/chat.md
      - how-to/segmentation.md
      - how-to/vae.md
      - how-to/diffusion.md
      - how-to/contrastive.md
      - how-to/regression.md
      - how-to/gradients.md
  - Command line:
      - own-experiments.md
      - experiments.md
      - predicting.md
  - Inside:
      - kernels.md
      - benchmarks.md
      - formats.md
      - architecture.md
      - contributing.md
  - API reference:
      - reference/layers.md
      - reference/training.md
      - reference/inspection.md
      - reference/interop.md
      - reference/models.md
      - reference/data.md
      - reference/augment.md
      - reference/losses.md
      - reference/kernels.md
      - reference/text.md
