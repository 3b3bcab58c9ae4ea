# The conda route to the same pinned packages: `conda env create -f environment.yml` in the checkout.
name: fimi_banking
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[train,dev]
