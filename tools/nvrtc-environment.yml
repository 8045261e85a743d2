# What `./run test` compiles the GPU kernels with on a machine that has no CUDA toolkit.
name: switchyard-nvrtc
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-nvrtc=13.0
