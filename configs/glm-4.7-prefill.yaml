# GLM-4.7 as in glm-4.7.yaml, with KV tiers and a prefill pool. Each replica of either takes 4 H200.
# For vLLM 0.35: the `gpu-latest` extra, or the image. Never run on a GPU; sizes are arithmetic.
# The API listens on every interface, so set GUIDERAIL_API_KEYS.
device: gpu
http: {host: 0.0.0.0, port: 8000}
ingress: {replicas: {min: 2, max: 8}}
preprocessor: {replicas: {min: 2, max: 8}}
models:
  glm-4.7:
    source: zai-org/GLM-4.7-FP8
    family: glm47
    tensor_parallel: 4
    replicas: {min: 2, max: 8, target_requests: 4}
    max_queued: 32
    wake_timeout_s: 1800 # a stream waits this long for a replacement to load
    speculative: {method: mtp, num_speculative_tokens: 1}
    grammar_drafts: true
    chat_template_kwargs: {clear_thinking: false} # so that a turn's prompt extends the last
    # An agent turn of 95,000 tokens has 36 GB of KV. So host memory holds 5, and the directory 110.
    kv_tiers: {host_memory_gb: 200, directory: /kv, directory_gb: 4000}
    rdma: {rdma/ib: 1} # over TCP, moving a turn's KV can take longer than computing it
    prefill:
      replicas: {min: 1, max: 4}
      min_new_tokens: 8192
      engine: {max_num_batched_tokens: 16384} # no stream waits for a step here
    engine:
      gpu_memory_utilization: 0.95
      max_model_len: 202752
      max_num_seqs: 8
      override_generation_config: {top_p: 0.95}
