# Kimi K3 (about 1.7 TB) on one node of 8 B300 or GB300, drafting with DSpark.
# Never run on a GPU. The API listens on every interface, so set GUIDERAIL_API_KEYS.
device: gpu
http: {host: 0.0.0.0, port: 8000}
ingress: {replicas: {min: 2, max: 8}}
preprocessor: {replicas: {min: 2, max: 8}}
models:
  kimi-k3:
    source: moonshotai/Kimi-K3
    family: kimi_k3
    trust_remote_code: true # vLLM runs the checkpoint's tokenizer and image code
    tensor_parallel: 8
    max_queued: 128
    wake_timeout_s: 3600 # loading may take this long
    speculative:
      method: dspark
      model: RedHatAI/Kimi-K3-speculator.dspark
      num_speculative_tokens: 8
      draft_sample_method: probabilistic
      rejection_sample_method: block
    engine:
      gpu_memory_utilization: 0.95
      load_format: fastsafetensors
      enable_prefix_caching: true
      max_model_len: -1 # as much of the 1048576 as the KV cache holds
      max_num_seqs: 128
      override_generation_config: {top_p: 0.95}
