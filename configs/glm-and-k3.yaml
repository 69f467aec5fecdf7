# GLM-4.7 on H200 nodes and Kimi K3 on B300 nodes, with a route that splits callers between them.
# Give the nodes their labels: ray start --labels gpu=h200
# Recipe: vllm-project/recipes at 8959cf6, models/zai-org/GLM-4.7.yaml, "Tensor Parallel + MTP",
# and models/moonshotai/Kimi-K3.yaml: single_node_tp on Blackwell, with spec_decoding.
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
    node_labels: {gpu: h200}
    replicas: {min: 1, max: 2, target_requests: 4}
    max_queued: 32
    wake_timeout_s: 1800 # a stream waits this long for a replacement to load
    speculative: {method: mtp, num_speculative_tokens: 1}
    grammar_drafts: true
    chat_template_kwargs: {clear_thinking: false} # so that a turn's prompt extends the last
    engine:
      gpu_memory_utilization: 0.95
      max_model_len: 202752 # the model's whole context; the recipe's 65536 is too short for agents
      # The KV cache holds about 400,000 tokens: four agent turns of 95,000, or more shorter ones.
      max_num_seqs: 8
      override_generation_config: {top_p: 0.95}
  kimi-k3:
    source: moonshotai/Kimi-K3
    family: kimi_k3
    trust_remote_code: true # vLLM runs the checkpoint's tokenizer and image code
    tensor_parallel: 8
    node_labels: {gpu: b300}
    max_queued: 64
    wake_timeout_s: 3600 # loading may take this long
    speculative:
      method: dspark
      model: RedHatAI/Kimi-K3-speculator.dspark
      num_speculative_tokens: 8
      draft_sample_method: probabilistic
      rejection_sample_method: block
    env:
      VLLM_ALLREDUCE_USE_FLASHINFER: "1"
      VLLM_ENGINE_READY_TIMEOUT_S: "3600"
    engine:
      gpu_memory_utilization: 0.95
      # The cache holds about 28 agent turns of 95,000 tokens, each with a state for every draft.
      max_num_seqs: 24
      load_format: fastsafetensors
      enable_flashinfer_autotune: false
      enable_prefix_caching: true
      kv_cache_dtype: fp8
      attention_config: {use_prefill_query_quantization: true, mla_prefill_backend: flashinfer}
      max_model_len: -1 # as much of the recipe's 1048576 as the KV cache holds
      override_generation_config: {top_p: 0.95}
routes:
  assistant: {glm-4.7: 90, kimi-k3: 10}
