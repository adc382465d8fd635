site_name: rlloop
site_description: Model-based reinforcement learning for Gymnasium envs and logs, in few steps
use_directory_urls: false  # so that the built pages open from a folder
exclude_docs: "*.py"
hooks: [docs/hooks.py]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}

theme:
  name: material
  font: false  # nothing is fetched from the network
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            members_order: source
            heading_level: 3
            filters: ["!^_", "^__call__$", "^__init__$"]
            merge_init_into_class: true

nav:
  - Overview: index.md
  - With an env: [environments.md, planners.md, pictures.md, datasets.md, reuse.md, sweeps.md, gpu.md]
  - With a plant: [plants.md, verdict.md, identification.md, problem.md, equipment.md, readings.md, deploying.md]
  - Reference: [method.md, api.md, config.md, runs.md, benchmarks.md, comparison.md]
  - The project: [architecture.md, CONTRIBUTING.md, CHANGELOG.md]
