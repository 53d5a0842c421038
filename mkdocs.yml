site_name: kneron_mdl
site_dir: build/site
use_directory_urls: false
exclude_docs: "*.py"
hooks: [docs/generate.py]
theme: {name: readthedocs, highlightjs: false, navigation_depth: 3}
extra_css: [site.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            show_if_no_docstring: true
            filters: ["!^_"]
markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - files.md
      - running.md
      - evaluating.md
      - compiling.md
      - retraining.md
      - sessions.md
      - boards.md
      - micropython.md
      - migrating.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/operators.md
      - troubleshooting.md
      - glossary.md
      - formats.md
      - evidence.md
      - benchmarks.md
  - Project:
      - internals.md
      - contributing.md
