# Publishes the site of `make docs`. Set the source of GitHub Pages to "GitHub Actions", then run this workflow.
name: site

on:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: site

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build without the training packages
        run: |
          python -m venv .venv
          .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable '.[docs]'
          make docs READY=
      - uses: actions/upload-pages-artifact@v3
        with:
          path: out/site

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
