# GLM-4.7 in FP8 (about 430 GB) on 4 H200, with grammar drafts beside its own MTP layer.
# Recipe: vllm-project/recipes at 8959cf6, models/zai-org/GLM-4.7.yaml, "Tensor Parallel + MTP".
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
