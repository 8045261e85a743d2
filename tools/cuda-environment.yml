# What a CUDA build gets LibTorch from: PyTorch's wheel, and the headers that its packages leave out.
name: switchyard-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11 # Only to run pip.
  - pip
  - pip:
      - torch==2.11.0
      - nvidia-cuda-crt==13.0.88
      - nvidia-cuda-cccl==13.0.85
