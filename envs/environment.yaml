# What the jobs need, for `snakemake --sdm conda`. Snakemake itself stays outside.
# conda picks a CUDA build of pytorch where it sees a driver; docs/clusters.md shows how to insist.
channels:
  - conda-forge
dependencies:
  # The newest for which all of these were found.
  - python =3.12
  - accelerate >=1.13,<1.17
  - datasets >=5.0
  - filelock >=4.0
  - huggingface_hub >=1.0,<3
  - jinja2 >=3.1
  - numpy >=2.0
  - openpyxl >=3.1
  - pandas >=3.0
  - peft >=0.18,<0.23
  - pooch >=1.9,<2
  - protobuf >=5
  - pyarrow >=21
  - pydantic >=2.11
  - pytorch >=2.11,<2.17
  - pyyaml >=6.0
  - rapidfuzz >=3.10
  - regex >=2024.11
  - safetensors >=0.4
  - scipy >=1.14
  - sentencepiece >=0.2
  - tokenizers >=0.22
  - tqdm >=4.66
  - transformers >=5.17,<5.28
