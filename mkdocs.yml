site_name: lightning-fairmeta
site_description: Fair learning from little data, for PyTorch Lightning
site_dir: build/site
# Pages link to .html files, so the site can be read from the disk without a server.
use_directory_urls: false
# The hook makes the README the home page, and so the paths under nav start at the repository's root.
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, lightning_fairmeta]

# Do not build with --quiet: it hides the warnings, and a broken link then passes.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Web fonts would be loaded from the network.
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}
extra_css: [docs/site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            # Each class in docs/reference.md must list its members or turn these off, or its inherited hooks appear.
            inherited_members: true
            members: false

nav:
  - Home: README.md
  - docs/concepts.md
  - Fair at each site:
      - docs/your-table.md
      - docs/your-model.md
      - docs/choosing.md
      - docs/training.md
      - docs/new-sites.md
      - docs/over-time.md
      - docs/audit.md
      - docs/serving.md
  - Going further:
      - docs/label-types.md
      - docs/comparing.md
      - docs/lightning.md
      - docs/your-method.md
      - docs/fairbatch.md
  - Look-up:
      - docs/results.md
      - docs/maths.md
      - docs/metrics.md
      - docs/reference.md
  - Changelog: CHANGELOG.md
  - Contributing: CONTRIBUTING.md
