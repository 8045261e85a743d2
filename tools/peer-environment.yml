# What `./run compare` and `./run bench` install: the peers, apart from the build's own toolchain.
name: switchyard-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5.9
  - gxx=15.3        # For torch.compile.
  - gperftools=2.18 # tcmalloc, one of the peer's allocators.
  - llama.cpp=9222=cpu*
  - pytest=9
  - pytest-xdist=3
  - pip
  - pip:
      - auto-round==0.15.0
      - gguf==0.19.0
      - compressed-tensors==0.21.0
      - torchtitan==0.2.2
