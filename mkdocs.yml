site_name: demoreel
site_description: Open robot demonstration data in any format, and serve training batches from it, fast.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /repository/
watch: [README.md, src]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the pages load nothing from other sites
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.integrate]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__(getitem|iter|len)__$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/inspect.md
      - guides/train.md
      - guides/match.md
      - guides/mix.md
      - guides/deploy.md
      - guides/clean.md
      - guides/convert.md
      - guides/own-data.md
      - guides/record.md
      - guides/speed.md
      - guides/remote.md
      - guides/own-recordings.md
      - guides/add-a-format.md
      - Example scripts: examples.md
      - Coming from:
          - wholearm.py: coming-from/wholearm.md
          - chunk_act_obs: coming-from/chunk_act_obs.md
          - inspect_hdf5.py: coming-from/inspect_hdf5.md
          - inspect_actions.py: coming-from/inspect_actions.md
  - Reference:
      - commands.md
      - Training:
          - loading.md
          - pool.md
          - windows.md
          - transforms.md
          - augmentation.md
          - statistics.md
          - presets.md
          - mixing.md
          - recipes.md
      - Trainers:
          - trainers/lerobot.md
          - trainers/openpi.md
          - trainers/groot.md
          - trainers/openvla-oft.md
          - trainers/diffusion-policy.md
          - trainers/robomimic.md
      - Inspecting:
          - meaning.md
          - checking.md
          - ranking.md
          - viewer.md
          - inspecting.md
          - notebooks.md
      - Writing:
          - editing.md
          - converting.md
          - repairing.md
          - publishing.md
          - packing.md
          - embedding.md
          - outputs.md
      - Beyond one machine:
          - remote.md
          - buckets.md
          - clusters.md
          - ray.md
      - Formats:
          - Overview: formats/README.md
          - formats/lerobot.md
          - formats/rlds.md
          - formats/hdf5.md
          - RoboMME: formats/robomme.md
          - formats/zarr.md
          - formats/ros.md
          - formats/folders.md
          - formats/scenes.md
          - formats/pack.md
      - benchmarks.md
  - Python API:
      - api/datasets.md
      - api/sampling.md
      - api/transforms.md
      - api/tools.md
      - api/presets.md
      - api/trainers.md
      - api/compat.md
      - api/plugins.md
  - Project:
      - Changelog: changelog.md
      - contributing.md
      - architecture.md
      - internals.md
