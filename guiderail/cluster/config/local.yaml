# What `guiderail up` serves when it is given no config: one small model that runs on a CPU.
models:
  smollm2:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    engine:
      max_model_len: 4096
